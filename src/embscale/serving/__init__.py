"""Model directories and the lists that they serve. A dot-product model is served without torch."""
