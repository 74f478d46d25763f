"""Fitting one cell, on one device or several."""
