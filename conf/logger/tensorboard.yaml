_target_: pytorch_lightning.loggers.TensorBoardLogger
name: tensorboard  # in the cell's directory
