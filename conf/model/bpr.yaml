_target_: embscale.models.bpr.BPR
name: bpr
dim: ${embedding_dim}
