"""Comparisons of test scores: `embscale compare` among methods, and `split` and `evaluate` for an outside model."""
