"""Hydra imports every plugin at every start, so these modules defer their imports until they run."""
