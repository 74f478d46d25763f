# In a file of their own, so that an experiment can override them in turn.
defaults:
  - override /hydra/sweeper: ellipsis
  - override /hydra/launcher: local
  - override /hydra/help: embscale
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none
