_target_: hydra_plugins.embscale_sweep.local.LocalLauncher
cells_per_gpu: 4  # the maximum; memory may allow fewer
