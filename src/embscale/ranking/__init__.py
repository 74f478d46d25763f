"""Top-K lists and ranking metrics. `order`, `top_k`, `metrics` and `exposure` do not import torch."""
