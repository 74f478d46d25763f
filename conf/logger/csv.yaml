_target_: pytorch_lightning.loggers.CSVLogger
name: csv  # in the cell's directory
