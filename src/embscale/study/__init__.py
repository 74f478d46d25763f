"""The directory that collects results: cells, their records and the table of them. This does not import torch."""
