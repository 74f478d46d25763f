# @package _global_
# Which family of models scales best: each on a small grid of settings, of which validation picks one at every width.
defaults:
  - override /protocol: scaled

study: multirun/families
report: true

hydra:
  sweeper:
    params:
      model: lightgcn,neumf,sgl
      dataset: ml-100k,lastfm-hetrec,modcloth-marketbias
      noise.ratio: 0,0.3
      embedding_dim: 32,64,256,1024
      protocol.l2: 0.001,0.003,0.01
    also:
      - model: bpr
        protocol.l2: 0.003,0.01,0.03
      - model: svd
        protocol.l2: 0.003
        model.knee: 2,8,32,128
        model.sharpness: 1,3
        model.popularity_power: -0.2,0
      - model: ials
        protocol.l2: 0.003
        model.unobserved: 0.01,0.03,0.1,0.3,1
        model.l2: 0.005,0.015,0.025,0.05
      - model: distilled
        protocol.l2: 0.003
        model.graph_share: 0.1,0.3
        model.knee: 8,32,128
