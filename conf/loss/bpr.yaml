# The pairwise loss in place of the model's own, as the paper's appendix D.1 implies for NeuMF.
_target_: embscale.models.losses.PairwiseLoss
name: bpr
