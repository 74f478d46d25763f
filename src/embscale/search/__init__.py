"""The search for the best model at each width, on validation data only. It prints nothing and does not import torch."""
