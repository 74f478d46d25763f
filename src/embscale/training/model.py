"""The path under which classes pickled by earlier releases refer to `embscale.Model`."""

from embscale.data.datamodule import InteractionBatch
from embscale.models.model import Model

__all__ = ["InteractionBatch", "Model"]
