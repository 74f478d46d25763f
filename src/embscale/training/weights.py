"""A trained model and its stored weights: a block model's own, or the final vectors, which need no code to serve.

Lightning is imported only to load a block model.
"""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch

from embscale.data.dataset import Dataset
from embscale.models.context import Context
from embscale.models.weights import Weights
from embscale.ops.group import ProcessGroup
from embscale.ranking.scorer import Scorer
from embscale.runtime.files import is_intact
from embscale.study.cell import load_tested_dataset, make_missing_weights_error
from embscale.study.directory import VECTORS
from embscale.study.record import Record
from embscale.study.store import Study
from embscale.training import shards
from embscale.training.diagnosis import measure_noise_fit
from embscale.training.fitted import Arrays, FittedModel

if TYPE_CHECKING:
    from embscale.models.base import Recommender
    from embscale.models.module import RecommenderModule

_CPU, _SINGLE_PROCESS = torch.device("cpu"), ProcessGroup()
_MAX_SERVED_BYTES = 2**27
"""The largest final embeddings that are stored beside a block model's weights, so that serving needs no torch."""


class TrainedModel(FittedModel):
    """A `model`, built with `context`, and the `scorer` of its final weights."""

    def __init__(self, model: "RecommenderModule", context: Context, scorer: Scorer) -> None:
        self.model, self._context, self._scorer = model, context, scorer
        weights = getattr(model, "weights", None)
        self._block_weights = weights if isinstance(weights, Weights) else None

    @property
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        return _extract_vectors(self._scorer)

    @property
    def scorer(self) -> Scorer:
        return self._scorer

    @property
    def is_dot_product(self) -> bool:
        return self._scorer.is_dot_product

    def get_weights(self) -> tuple[Arrays, Arrays]:
        if not (weights := self._block_weights):
            return {}, {}
        arrays = {name: weight.float().cpu().numpy() for name, weight in weights.concatenate_blocks().items()}
        return {name: arrays.pop(name) for name in weights.tables}, arrays

    def measure_noise_fit(self, data: Dataset, seed: int, batch_size: int) -> dict[str, float]:
        setup, sample_losses = self.model.training_setup, self.model.compute_diagnostic_losses
        return measure_noise_fit(self._scorer, data, seed, setup.sampler.batch_size, sample_losses, setup.objective)

    def save_weights(self, directory: Path, group: ProcessGroup) -> bool:
        scorer = self._scorer
        if not self._block_weights:
            return save_vectors(directory, scorer, group)
        layout = list(self.model.iter_stored_tensors())
        files = shards.get_shard_writers(layout, {"value": [tensor for *_, tensor in layout]}, {}, self._context)
        is_small = sum(block.nbytes for block in scorer.blocks) <= _MAX_SERVED_BYTES
        if files and is_small and scorer.is_dot_product and scorer.columns.size == 1:
            files |= _get_vectors_writer(scorer)
        return shards.write_shards(directory, files, group, scorer.device)


def save_vectors(directory: Path, scorer: Scorer, group: ProcessGroup) -> bool:
    """Have the first device of `group` store the vectors of `scorer` in `directory`. Return False if it could not."""
    return shards.write_shards(directory, {} if group.rank else _get_vectors_writer(scorer), group, scorer.device)


def load_scorer(
    study: Study, record: Record, device: torch.device = _CPU, group: ProcessGroup = _SINGLE_PROCESS
) -> Scorer:
    """Return the scorer of the finished cell `record` of `study` as it was tested, on `device` in `group`."""
    if record.config.model.footprint.kind == "blocks":
        return load_model(study, record, device, group).scorer()
    if not is_intact(path := study.get_cell_directory(record.id).weights / VECTORS):
        raise make_missing_weights_error(study, record)
    with np.load(path) as stored:
        return Scorer([torch.from_numpy(np.vstack([stored["users"], stored["items"]])).to(device)], record.data.users)


def load_model(
    study: Study, record: Record, device: torch.device = _CPU, group: ProcessGroup = _SINGLE_PROCESS
) -> "Recommender":
    """Return the block model of the finished cell `record` of `study` with its tested weights, on `device`."""
    from embscale.models.base import Recommender
    from embscale.training.build import build_context, build_model

    data = load_tested_dataset(study, record)
    model = build_model(record.config, build_context(record.config, data, device, group))
    assert isinstance(model, Recommender)
    if not (stored := shards.read_shards(study.get_cell_directory(record.id).weights)):
        raise make_missing_weights_error(study, record)
    layout = list(model.iter_stored_tensors())
    stored.copy_into(layout, {"value": [tensor for *_, tensor in layout]})
    return model.eval()


def _extract_vectors(scorer: Scorer) -> tuple[np.ndarray, np.ndarray]:
    table = torch.cat([*scorer.blocks], 1) if len(scorer.blocks) > 1 else scorer.blocks[0]
    users, items = np.split(table.float().cpu().numpy(), [scorer.n_users])
    return users, items


def _get_vectors_writer(scorer: Scorer) -> shards.FileWriters:
    def write_vectors(file: BinaryIO) -> None:
        users, items = _extract_vectors(scorer)
        np.savez(file, users=users, items=items)

    return {VECTORS: write_vectors}
