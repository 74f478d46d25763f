# @package _global_
study: multirun/demo
report: true

protocol:
  lr: 0.01  # ten times the paper's, so that the sweep takes about a minute

hydra:
  sweeper:
    params:
      loss: default,drop
      embedding_dim: 2,4,...,1024
      seed: 1,2,3
