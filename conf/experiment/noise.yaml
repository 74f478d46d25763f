# @package _global_
# How noise changes the curves: false positives at three ratios.
study: multirun/noise
report: true

hydra:
  sweeper:
    params:
      model: bpr
      dataset: ml-100k
      noise.ratio: 0,0.1,0.3
      embedding_dim: 2,4,...,4096
      seed: 1,2,3
    also:
      - model: neumf,lightgcn,sgl
        embedding_dim: 16,64,256,1024
