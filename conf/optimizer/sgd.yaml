_target_: torch.optim.SGD
name: sgd
momentum: 0
nesterov: false
weight_decay: 0
