_target_: embscale.models.lightgcn.LightGCN
name: lightgcn
dim: ${embedding_dim}
layers: 2
footprint: {views: 1}
