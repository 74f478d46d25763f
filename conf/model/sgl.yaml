_target_: embscale.models.sgl.SGL
name: sgl
dim: ${embedding_dim}
layers: 3
augment: edge_dropout  # or node_dropout, random_walk, feature_masking, edge_dropout+feature_masking
drop_ratio: 0.1        # the fraction of edges, nodes or columns that a view loses
temperature: 0.5
ssl_weight: 0.05
footprint: {views: 3, contrastive: true}
