# T-CE (Wang et al., 2021) drops the positive samples with the highest losses.
_target_: embscale.models.losses.TruncatedLoss
name: truncated
drop_rate: 0.2      # the fraction of each batch that is dropped
warmup_steps: 1000  # the optimizer steps over which that fraction rises from 0
