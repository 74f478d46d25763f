defaults:
  - file

name: synthetic
tastes:
  users: 900
  items: 700
  per_user: 50    # interactions, on average
  rank: 24        # latent factors
  sharpness: 3.0  # the scale of the affinities, relative to the sampling noise
  skew: 0.8       # an item's weight is its popularity rank to the power -skew
  noise: 0.1      # the fraction of interactions that are uniformly random
  seed: 0
