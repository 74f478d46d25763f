"""The Python interface: `sweep`, `choose` and their results."""
