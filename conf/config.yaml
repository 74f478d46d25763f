defaults:
  - _self_
  - hydra_plugins
  - model: bpr
  - loss: default
  - optimizer: adam
  - scheduler: none
  - dataset: synthetic
  - protocol: paper
  - trainer: default
  - logger: wandb
  - experiment: null

embedding_dim: 64        # the default of model.dim; either can be swept
seed: 1                  # initial weights, batches, negatives, dropout and noise, but not the split
study: multirun/default  # the directory that collects results
report: false            # end the launch by writing the study's report
cell: null               # the id of a stored cell, to train it again from the study's copy of the data
callbacks: {}            # Lightning callbacks by name, each with a _target_

noise:
  ratio: 0       # the fraction of the training pairs that are injected noise
  kind: uniform  # or popularity, swapped

hydra:
  mode: MULTIRUN  # a single cell is a sweep of one
  sweep:
    dir: ${study}/launches/${now:%Y-%m-%d_%H-%M-%S_%f}
