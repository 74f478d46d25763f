"""Running a user's model or loss on tiny data, to find mistakes and to measure how its memory grows."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from embscale.config.schema import Config
from embscale.data.datamodule import InteractionBatch
from embscale.data.dataset import Dataset
from embscale.data.sampling import BatchSampler
from embscale.inspection.resolution import build_objective, resolve_model
from embscale.models.context import Context
from embscale.ops.group import ProcessGroup
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng

MemoryModel = Callable[[int, int, int, int, int], float]
"""Peak bytes as a function of the users, items, training pairs, width and batch size."""

_WIDTH, _TILE = 24, 8
_SHAPE_COUNT = 16


def check_blocks(config: Config, few_rows: bool) -> bool:
    """Raise `UserError` if the block model of `config` computes something else on several blocks than on one.

    With `few_rows`, also if it differs when a step works on its batch's rows only. Return whether the model or its loss
    has parameters besides the declared weights.
    """
    expected, has_undeclared_parameters = _trace_training(config, _WIDTH, False)
    for uses_few_rows in [False] + [True] * few_rows:
        for stage, values in _trace_training(config, _TILE, uses_few_rows)[0].items():
            if values.shape == expected[stage].shape and values.allclose(expected[stage], 1e-5, 1e-7, equal_nan=True):
                continue
            if uses_few_rows:
                raise UserError(
                    f"model {config.model.name} differs in {stage} when a step works on its batch's rows only, "
                    "as it will on this data. `batch.triples` holds indices into `batch.nodes`"
                )
            raise UserError(
                f"model {config.model.name} differs in {stage} between one block of columns and several, so it would "
                "become another model as it gets wider. It may normalise a row within a block, or draw random numbers "
                "there. Only sums over columns may cross blocks; embscale.Model takes any PyTorch code"
            )
    return has_undeclared_parameters


def fit_memory_model(config: Config) -> MemoryModel:
    """Return the peak memory of the `embscale.Model` of `config`, fitted to steps on several small shapes."""
    rng, terms, measurements = create_rng(0, "shapes"), [], []
    for index in range(_SHAPE_COUNT):
        users, items, per_user, batch_size = map(int, rng.integers([70, 70, 2, 20], [200, 200, 9, 120]))
        data, dim = _make_tiny_dataset(users, items, per_user), 16 << index % 3
        try:
            with _open_model(config, data, dim, tile=dim) as model:
                measurements.append(_measure_step_bytes(model, batch_size))
        except UserError:
            raise
        except Exception:  # it may need the real data or a Trainer; if it has a bug, its cell will report that
            return lambda users, items, pairs, dim, batch_size: 28.0 * (users + items) * dim + 12.0 * batch_size * items
        terms.append(_get_memory_terms(users, items, len(data.train), dim, batch_size))
    factors = nnls(np.array(terms), np.array(measurements, float))[0]
    return lambda *shape: float(factors @ _get_memory_terms(*shape))


def format_user_error(error: Exception) -> str:
    """Return the message of `error` with the last line outside embscale and the libraries that it passed through."""
    frames, package = traceback.extract_tb(error.__traceback__), str(Path(__file__).parents[1])
    user_frames = [f for f in frames if not f.filename.startswith(package) and "site-packages" not in f.filename]
    location = f" (line {user_frames[-1].lineno} of {Path(user_frames[-1].filename).name})" if user_frames else ""
    return f"{type(error).__name__}: {error}{location}"


@contextmanager
def _open_model(config: Config, data: Dataset, dim: int, **layout: Any) -> Iterator[Any]:
    """Yield the model of `config`, with torch's generator seeded and no warning that `self.log` lacks a Trainer."""
    model_class, arguments = resolve_model(config.model)
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        context = Context(data, dim, 0, objective=build_objective(config.loss), **layout)
        yield model_class.from_config(config, context, arguments)


def _iter_batches(model: Any, batch_size: int) -> Iterator[InteractionBatch]:
    data = model.training_setup.sampler.data
    for ids in BatchSampler(data, 0, batch_size, model.n_negatives).iter_batches(0):
        yield InteractionBatch.from_node_ids(ids, data.n_users)


def _trace_training(config: Config, tile: int, few_rows: bool) -> tuple[dict[str, Tensor], bool]:
    """Return the results of three steps by stage, and whether the model has undeclared parameters."""
    data = _make_tiny_dataset(60, 70, 3)
    layout = {"tile": tile, "few_rows": few_rows, "base_dim": config.protocol.base_dim, "dtype": torch.float64}
    with _open_model(config, data, _WIDTH, **layout) as model:
        optimizer, losses = torch.optim.Adam(model.double().parameters(), 1e-3), []

        def score_all_pairs() -> Tensor:
            scores: Tensor = model.eval().scorer().score_grid(torch.arange(data.n_users), torch.arange(data.n_items))
            return scores

        model.begin_epoch(0)
        trace = {"the scores of `embed`": score_all_pairs()}
        for step, batch in zip(range(3), _iter_batches(model.train(), 8), strict=False):
            optimizer.zero_grad()
            losses.append(model.compute_replica_loss(batch, ProcessGroup(), step, step))
            losses[-1].backward()
            optimizer.step()
        trace |= {"the loss of `block_sums`": torch.stack(losses), "its trained weights": score_all_pairs()}
        return trace, bool(model.get_undeclared_parameters())


def _get_memory_terms(users: int, items: int, pairs: int, dim: int, batch_size: int) -> np.ndarray:
    per_column, per_sample = [users, items, pairs, batch_size, dim, 1], [users, items, batch_size, 1]
    return np.array([*(n * dim for n in per_column), *(n * batch_size for n in per_sample), pairs, 1], float)


def _measure_step_bytes(model: Any, batch_size: int) -> int:
    """Count five times the weights (with a gradient, two moments and the best copy), and three times what is saved."""
    saved: dict[int, int] = {}
    weights = {tensor.untyped_storage().data_ptr(): tensor.nbytes for *_, tensor in model.iter_stored_tensors()}

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        loss = model.compute_replica_loss(next(_iter_batches(model, batch_size)), ProcessGroup(), 0, 0)
    loss.backward()
    model.build_ranking_scorer()
    return 5 * sum(weights.values()) + 3 * sum(saved.values())


def _make_tiny_dataset(n_users: int, n_items: int, per_user: int) -> Dataset:
    items = create_rng(0, "tiny").random((n_users, n_items)).argsort(1)[:, :per_user]
    pairs = Pairs.from_ids(np.arange(n_users).repeat(per_user), items.ravel(), n_users)
    return Dataset(n_users, n_items, pairs, pairs, pairs)
