defaults:
  - default

template: |-
  usage: embscale train [-m] [--config-dir DIR] [--cfg job] KEY=VALUE[,VALUE...] ...

  Train every combination of the values that the study does not hold yet. For example:

    embscale train -m model=bpr,sgl dataset=ml-100k model.dim=2,4,...,256 seed=1,2,3

  Groups (GROUP=OPTION)

  $APP_CONFIG_GROUPS
  Settings (GROUP.KEY=VALUE)

  $CONFIG
