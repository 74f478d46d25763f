"""Fitting one cell of a study, testing it once, and filling in its record."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from platform import python_version

import numpy as np
import torch
from numpy.typing import NDArray

from embscale.data.noise import inject_noise
from embscale.data.sampling import select_ranked_users
from embscale.ops.group import ProcessGroup
from embscale.ops.products import use_precision
from embscale.ops.spectrum import compute_spectrum
from embscale.ranking.evaluation import Evaluation
from embscale.ranking.exposure import measure_exposure
from embscale.ranking.scorer import Scorer
from embscale.study.cell import Cell, load_tested_dataset
from embscale.study.record import EmbeddingSpectrum, Record
from embscale.tracking import WandbRun
from embscale.training import process, weights
from embscale.training.fitted import FittedModel
from embscale.training.fitting import fit_model, load_fitted_model
from embscale.training.plans import FixedEpochs, StudyRun
from embscale.training.worker_env import Heartbeat, WorkerEnv

VERSIONS = {"python": python_version()} | {
    name: version(name) for name in ("embscale", "torch", "pytorch-lightning", "numpy", "numba")
}
_popularity_cache: dict[Hashable, tuple[dict[str, float], NDArray[np.float32]]] = {}


def measure_cell(
    cell: Cell,
    record: Record,
    env: WorkerEnv,
    group: ProcessGroup,
    run: WandbRun,
    send_heartbeat: Callable[[Heartbeat], None],
) -> None:
    """Fit `cell` on the device of `env` in `group`, fill in `record`, and store the cell's other files.

    A trained model logs its epochs to `run` and reports its progress to `send_heartbeat`.
    """
    config, device = record.config, process.get_device(env)
    protocol, is_solver = config.protocol, config.model.footprint.kind == "solver"
    record.device, record.versions = f"{env.world_size} x {process.describe_device(device)}", VERSIONS
    record.planned_bytes = cell.workload.estimate_memory(env.world_size, env.gpu is not None)
    validation, test = _build_evaluations(cell, record, env, group)
    record.popular, popularity_ndcg = _evaluate_popularity(validation, test, record, group)
    record.unreachable_fraction = float(np.mean(test.data.popularity[test.data.test.items] == 0))

    start, plan = time.perf_counter(), StudyRun(record, validation, group, run, send_heartbeat)
    fitted = fit_model(cell, validation.data, env, plan)
    if is_solver:
        record.stop_reason = "solved"
    else:  # the training loop has evaluated the float32 model and counted its own time
        start = time.perf_counter()
    if is_solver or protocol.dtype:
        record.metrics |= _compute_validation_metrics(validation, fitted.round_vectors(record.dtype).scorer, record)
    if protocol.refit:
        del fitted
        fitted = _fit_again(cell, test, env, plan)
    scorer = fitted.round_vectors(record.dtype).scorer
    if is_solver or protocol.dtype or protocol.refit:
        record.metrics |= _compute_test_metrics(test, scorer)

    record.metrics |= measure_exposure(test.ranker, scorer, test.data, protocol.top_k)
    use_precision("float32")  # TF32 would round the small singular values away
    record.fit = fitted.measure_noise_fit(test.data, config.seed, cell.workload.batch_size)
    blocks, columns = fitted.scorer.blocks, fitted.scorer.columns
    width = config.model.dim if columns.size > 1 else sum(block.shape[1] for block in blocks)
    record.spectrum = EmbeddingSpectrum(**compute_spectrum(blocks, width, columns)._asdict())
    record.seconds = round((record.seconds or 0) + time.perf_counter() - start, 3)
    peaks = torch.zeros(group.size, dtype=torch.int64, device=device)
    peaks[group.rank] = process.get_peak_bytes(device)
    record.peak_bytes = int(group.sum_(peaks).max())

    if group.rank == 0:
        cell.directory.write_user_ndcg(test.user_ndcg)
        cell.directory.write_popularity_ndcg(popularity_ndcg)
        cell.directory.write_target_ranks(test.target_ranks)
    if config.trainer.keep_weights != "none" and not fitted.save_weights(cell.directory.weights, group):
        record.message = "its weights could not be written; is the disk full?"
    record.status, record.trained_at = "done", record.trained_at or datetime.now(UTC)


def rescore_cell(cell: Cell, done: Record, env: WorkerEnv, group: ProcessGroup) -> Record:
    """Return the finished record `done` with the metrics at the further cut-offs of `cell`, from its stored weights.

    They are ranked on the device of `env` in `group`. The cell must not have `protocol.refit`, whose stored weights
    were fitted to the validation part.
    """
    assert not done.config.protocol.refit
    requested = cell.create_successor_record(done)
    (evaluation, _), top_k = _build_evaluations(cell, requested, env, group), requested.config.protocol.top_k
    popularity_metrics, _ = _evaluate_popularity(evaluation, evaluation, requested, group)
    # The stored config has the layout and the code digests that the weights were trained with.
    stored = done.model_copy(update={"config": done.config.model_copy(update={"trainer": requested.config.trainer})})
    if done.config.protocol.dtype:
        scorer = load_fitted_model(cell.study, stored).round_vectors(done.dtype).scorer
    else:
        scorer = weights.load_scorer(cell.study, stored, process.get_device(env), group)
    metrics = _compute_validation_metrics(evaluation, scorer, requested) | _compute_test_metrics(evaluation, scorer)
    metrics |= measure_exposure(evaluation.ranker, scorer, evaluation.data, top_k)
    if group.rank == 0:
        cell.directory.write_target_ranks(evaluation.target_ranks)
    config = done.config.replace_values("protocol", top_k=top_k)
    if requested.config.trainer.keep_weights == "all":
        config = config.replace_values("trainer", keep_weights="all")
    update = {"config": config, "metrics": metrics | done.metrics, "popular": popularity_metrics, "message": None}
    return done.model_copy(update=update)


def _build_evaluations(
    cell: Cell, record: Record, env: WorkerEnv, group: ProcessGroup
) -> tuple[Evaluation, Evaluation]:
    """Return the evaluations for validation and for the test, which are one object unless `record` is refitted."""
    config, device = record.config, process.get_device(env)
    data = inject_noise(cell.study.load_dataset(cell.data.fingerprint), config.noise, config.seed)
    replicas = group if config.trainer.strategy == "ddp" else ProcessGroup()
    validation = Evaluation(data, config.protocol.top_k, replicas, device)
    if not config.protocol.refit:
        return validation, validation
    return validation, Evaluation(load_tested_dataset(cell.study, record), config.protocol.top_k, replicas, device)


def _fit_again(cell: Cell, test: Evaluation, env: WorkerEnv, plan: StudyRun) -> FittedModel:
    """Fit `cell` to `test.data`. A trained model keeps the batch size and the best epoch of the finished `plan`."""
    if cell.config.model.footprint.kind == "solver":
        return fit_model(cell, test.data, env, plan)
    config = cell.config.replace_values("protocol", batch_size=cell.config.protocol.get_batch_size(cell.data.train))
    epochs = FixedEpochs(plan.record.best_epoch or 1, plan.record.history)
    return fit_model(replace(cell, config=config), test.data, env, epochs)


def _compute_validation_metrics(evaluation: Evaluation, scorer: Scorer, record: Record) -> dict[str, float]:
    users = select_ranked_users(evaluation.data, "valid", record.config.protocol.valid_users)
    return evaluation.evaluate_scorer(scorer, "valid", users)


def _compute_test_metrics(evaluation: Evaluation, scorer: Scorer) -> dict[str, float]:
    return evaluation.evaluate_scorer(scorer, "test", select_ranked_users(evaluation.data, "test"))


def _evaluate_popularity(
    validation: Evaluation, test: Evaluation, record: Record, group: ProcessGroup
) -> tuple[dict[str, float], NDArray[np.float32]]:
    """Return the popularity baseline's metrics and its test NDCG@20 per user. A worker computes them once per split."""
    protocol, noise = record.config.protocol, record.config.noise
    noise_key = noise.ratio and (noise.model_dump_json(), record.seed)
    key = record.data.fingerprint, noise_key, tuple(protocol.top_k), protocol.valid_users, protocol.refit
    if key not in _popularity_cache or group.size > 1:  # ranks evaluate together, whatever each has cached
        metrics = _compute_validation_metrics(validation, validation.build_popularity_scorer(), record)
        scorer = test.build_popularity_scorer()
        metrics |= _compute_test_metrics(test, scorer)
        metrics |= measure_exposure(test.ranker, scorer, test.data, protocol.top_k)
        _popularity_cache[key] = metrics, test.user_ndcg
    metrics, user_ndcg = _popularity_cache[key]
    return dict(metrics), user_ndcg
