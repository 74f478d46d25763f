_target_: torch.optim.lr_scheduler.CosineAnnealingLR
name: cosine
interval: epoch  # or step, which makes T_max a number of steps
T_max: ${trainer.max_epochs}
eta_min: 0
