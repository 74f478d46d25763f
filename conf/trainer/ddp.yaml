# Every device holds the whole model and takes a part of each batch.
defaults:
  - default

strategy: ddp
devices: 2
