# Scores move no faster in a wide model than at width 256. docs/scaled.md says how these values were chosen.
defaults:
  - paper

name: scaled
base_dim: 256
wide_only: true
l2: 0.003
batch_size: null  # 2048, or less where an epoch would have under 16 steps
patience: 20
plateau_patience: 30
