name: wandb
project: ${oc.env:WANDB_PROJECT,embscale}
entity: ${oc.env:WANDB_ENTITY,null}
