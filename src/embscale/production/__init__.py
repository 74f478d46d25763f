"""Selecting a study's cell and turning it, as tested or refitted, into a model that `serving` can store."""
