# The learning rate of every optimizer is protocol.lr.
_target_: torch.optim.Adam
name: adam
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0
