"""The fused step: an optimisation of training a block model with Adam, for cells in which nothing can observe it."""
