"""From a command line to typed, validated settings. This package does not import torch."""
