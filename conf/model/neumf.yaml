_target_: embscale.models.neumf.NeuMF
name: neumf
dim: ${embedding_dim}
hidden: [128, 64]
dropout: 0.1
footprint:
  tables: 2
  hidden: ${oc.select:model.hidden.0,0}
