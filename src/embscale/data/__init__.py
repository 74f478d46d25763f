"""The data pipeline, from raw files to interactions, a split and batches. Only `datamodule` imports torch."""
