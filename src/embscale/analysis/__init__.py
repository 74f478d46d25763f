"""Statistics, selection and advice, computed from stored results without torch."""
