"""The result of fitting a model, with one interface for every kind. Imports torch only for a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embscale.runtime.quantization import quantize_vectors

if TYPE_CHECKING:
    from embscale.data.dataset import Dataset
    from embscale.ops.group import ProcessGroup
    from embscale.ranking.scorer import Scorer

Arrays = dict[str, np.ndarray]


class FittedModel(ABC):
    """A model after fitting."""

    @property
    @abstractmethod
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The float32 vectors of all users and of all items. For NeuMF they are the GMF tables."""

    @property
    @abstractmethod
    def scorer(self) -> "Scorer":
        """The model's scores."""

    @property
    def is_dot_product(self) -> bool:
        """Whether a score is the dot product of two of `vectors`."""
        return True

    def round_vectors(self, dtype: str) -> "FittedModel":
        """Return the model whose float32 vectors have the values that are stored in `dtype`."""
        if dtype == "float32":
            return self
        users, items = (table.astype(np.float32) for table in quantize_vectors(*self.vectors, dtype))
        return FittedVectors((users, items))

    def get_weights(self) -> tuple[Arrays, Arrays]:
        """Return a block model's whole tables, with users before items, and its other weights, by name."""
        return {}, {}

    def build_fold_in(self) -> Any:
        """Return the solver's `FoldIn` for new users, or None if the model has none."""
        return None

    @abstractmethod
    def measure_noise_fit(self, data: "Dataset", seed: int, batch_size: int) -> dict[str, float]:
        """Return `Record.fit` on triples of `data` drawn from `seed`. A solver takes batches of `batch_size`."""

    def save_weights(self, directory: Path, group: "ProcessGroup") -> bool:
        """Store in `directory` what `load_fitted_model` needs. Return False if a device in `group` could not."""
        from embscale.training.weights import save_vectors

        return save_vectors(directory, self.scorer, group)


class FittedVectors(FittedModel):
    """A model that consists of its `vectors`. `get_fold_in` is called for `build_fold_in`."""

    def __init__(self, vectors: tuple[np.ndarray, np.ndarray], get_fold_in: Callable[[], Any] = lambda: None) -> None:
        self._vectors, self._get_fold_in = vectors, get_fold_in

    @property
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        return self._vectors

    @cached_property
    def scorer(self) -> "Scorer":
        import torch

        from embscale.ranking.scorer import Scorer

        return Scorer([torch.from_numpy(np.vstack(self._vectors))], len(self._vectors[0]))

    def build_fold_in(self) -> Any:
        return self._get_fold_in()

    def measure_noise_fit(self, data: "Dataset", seed: int, batch_size: int) -> dict[str, float]:
        from embscale.training.diagnosis import measure_noise_fit

        return measure_noise_fit(self.scorer, data, seed, batch_size)
