"""The readers, which convert users' files to text columns."""
