# docs/models.md describes these settings.
_target_: embscale.solvers.ials.IALS
name: ials
dim: ${embedding_dim}
unobserved: 0.03
l2: 0.015
frequency_power: 1.0
epochs: 10
steps: 3
footprint: {kind: solver}
