"""embscale timed beside RecBole and plain PyTorch. `python -m benchmarks --help` runs it."""
