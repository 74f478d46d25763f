_target_: torch.optim.AdamW
name: adamw
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
