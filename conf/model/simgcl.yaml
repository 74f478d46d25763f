_target_: embscale.models.simgcl.SimGCL
name: simgcl
dim: ${embedding_dim}
layers: 2
radius: 0.1  # the length of the noise that a view adds to each row, in each layer
temperature: 0.2
ssl_weight: 0.02
footprint: {views: 3, contrastive: batch}
