_target_: torch.optim.Adagrad
name: adagrad
lr_decay: 0
eps: 1e-10
weight_decay: 0
