"""Weights & Biases: settings checked before training, and runs that never prompt, block for long or raise errors."""

from embscale.tracking.account import check_settings
from embscale.tracking.offline import discard_offline_runs, get_sync_warning, list_offline_runs
from embscale.tracking.run import WandbRun, filter_public_settings

__all__ = [
    "WandbRun",
    "check_settings",
    "discard_offline_runs",
    "filter_public_settings",
    "get_sync_warning",
    "list_offline_runs",
]
