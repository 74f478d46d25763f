# @package _global_
# The paper's figure 7: BPR and BPR_Drop at four save ratios.
study: multirun/figure7
report: true

hydra:
  sweeper:
    params:
      dataset: ml-100k,douban
      embedding_dim: 512,1024,...,32768
      seed: 1,2,3
    also:
      - loss: drop
        loss.save_ratio: 0.95,0.9,0.85,0.8
