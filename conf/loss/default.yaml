name: default  # the model's own loss, over the whole batch
