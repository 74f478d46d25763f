# Every device holds a part of the columns and takes the whole batch.
defaults:
  - default

strategy: sharded
devices: 2
