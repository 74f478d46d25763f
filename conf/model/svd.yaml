# docs/models.md describes these settings.
_target_: embscale.solvers.svd.FilteredSVD
name: svd
dim: ${embedding_dim}
rank: 256
user_power: 0.25
item_power: 0.25
knee: 32
sharpness: 1.0
popularity_power: -0.1
footprint: {kind: solver}
