"""Arithmetic on blocks of columns. Knows nothing of models."""
