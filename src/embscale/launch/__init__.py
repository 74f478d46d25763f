"""Training a sweep's missing cells, on this machine or through Slurm. Only a Slurm job's own code imports torch."""
