# R-CE (Wang et al., 2021) weights each sample by the predicted probability of its label, to the power beta.
_target_: embscale.models.losses.ReweightedLoss
name: reweighted
beta: 0.25
