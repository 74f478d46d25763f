# Multiplies the learning rate by `factor` after `patience` validations without a better protocol.monitor.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
name: plateau
mode: max
factor: 0.5
patience: 3
