# @package _global_
# A fixed grid at default settings: python train.py -m experiment=choose_width dataset.path=FILE
defaults:
  - override /dataset: file
  - override /protocol: scaled  # for any model that is trained in steps

study: multirun/choose_width
report: true

hydra:
  sweeper:
    params:
      model: svd,ials,distilled
      embedding_dim: 8,16,...,256
      seed: 1,2,3
