"""Training a cell's settings again on all the data, or on a newer log, with no validation and no search."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from embscale.config.jobs import compose_jobs
from embscale.config.schema import Config
from embscale.data.dataset import Dataset
from embscale.data.describe import get_dataset_notes
from embscale.data.later_input import load_later_dataset
from embscale.data.merging import merge_parts
from embscale.data.noise import inject_noise
from embscale.data.schema import get_input_schema
from embscale.inspection.cells import inspect_cells
from embscale.launch.machine import Machine
from embscale.launch.signals import handle_termination_signals
from embscale.production.assembly import build_artifact, read_half_life
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import Diverged, UserError
from embscale.runtime.events import DEFAULT_HALF_LIFE
from embscale.runtime.quantization import parse_dtype
from embscale.runtime.terminal import err, format_count
from embscale.serving.artifact import ModelArtifact
from embscale.serving.conversion import create_dtype_error
from embscale.study.cell import Cell
from embscale.study.record import DatasetSummary, Record
from embscale.study.store import Study
from embscale.training.fitting import fit_model
from embscale.training.plans import FixedEpochs
from embscale.training.worker_env import WorkerEnv

_SPLIT_KEYS = ("dataset.split", "dataset.split_seed", "dataset.resplit", "dataset.repeats")
_MACHINE_KEYS = ("trainer.accelerator", "trainer.threads", "trainer.max_memory_gib")


def refit_cell(
    study: Study,
    record: Record,
    overrides: Sequence[str] = (),
    *,
    log: Any = None,
    without_test: bool = False,
    allow_smaller: bool = False,
    warnings: Sequence[str] = (),
) -> ModelArtifact:
    """Return the model with the settings of `record`, trained on all the data of `study` or on a newer log.

    Args:
        overrides: Settings of the dataset, such as a newer `dataset.path`, and of the device.
        log: A DataFrame, a sparse matrix or a path to use instead of `dataset.path`.
        without_test: Whether to omit the test part, so that the result can still be tested.
        allow_smaller: Whether to accept a log that has under a tenth of the study's interactions.
        warnings: The caveats to store with the model.
    """
    config, dataset_overrides = _parse_overrides(overrides)
    has_newer_log = bool(dataset_overrides) or log is not None
    if has_newer_log and without_test:
        raise UserError("--without-test needs the study's copy of the data, since another log has no test part")
    data, source = study.load_dataset(record.data.fingerprint), f"the study's copy of {record.data.name}"
    with handle_termination_signals():  # so that temporary copies of the log are removed
        if has_newer_log or (record.config.dataset.sample_users and not without_test):
            data = _load_log(record, data, dataset_overrides, log, allow_smaller)
            source = f"the current {data.name}"
        else:
            data = merge_parts(data, include_test=not without_test)
            data = replace(data, test=Pairs.create_empty(data.n_users), held_out={})  # so that test items can be listed
        trained_on = "all but the test part" if without_test else "all the data"
        err.print(f"Refitting on {format_count(len(data.train), 'interaction')}: {trained_on} in {source}", style="dim")
        return fit_artifact(record, data, trained_on, config, warnings, read_half_life(study, record))


def fit_artifact(
    record: Record,
    data: Dataset,
    trained_on: str,
    machine_config: Config | None = None,
    warnings: Sequence[str] = (),
    half_life: float = DEFAULT_HALF_LIFE,
) -> ModelArtifact:
    """Train the settings of `record` on `data.train`, for as many epochs as were tested, and return the artifact.

    Args:
        trained_on: The description of `data`.
        machine_config: The source of the device settings, by default `conf/`.
        warnings: The caveats to store with the model.
        half_life: That of the trending items, in periods.
    """
    machine_config = machine_config or _parse_overrides([])[0]
    trainer = machine_config.trainer.model_copy(update=record.config.trainer.dump_identity_settings())
    config = record.config.model_copy(update={"trainer": trainer, "callbacks": {}, "logger": machine_config.logger})
    config = config.replace_values("protocol", batch_size=config.protocol.get_batch_size(record.data.train))
    cell = Cell.from_config(config, DatasetSummary.from_dataset(data).model_copy(update={"train": len(data.train)}))
    cell = replace(cell, config=inspect_cells([cell])[0])
    if (request := (machine := Machine.detect_local()).plan_resources(cell)).too_large:
        raise UserError(f"refitting {record.label} on one device {request.too_large.partition(';')[0]}")
    is_solver = cell.config.model.footprint.kind == "solver"
    threads = (trainer.threads or machine.cores) if is_solver else request.threads
    env, epochs = (
        WorkerEnv(threads, 0 if request.gpu_memory else None),
        FixedEpochs(record.best_epoch or 1, record.history),
    )
    try:
        fitted = fit_model(cell, inject_noise(data, config.noise, config.seed), env, epochs)
    except Diverged as error:
        raise UserError(f"refitting {record.label} diverged: {error}") from None
    artifact = build_artifact(fitted, record, data, trained_on, warnings, half_life)
    return replace(artifact, fold_in=artifact.new_users)  # releases the trained model and its device memory


def check_dtype(record: Record, dtype: object) -> None:
    """Raise UserError, before any training, if the model of `record` cannot be stored in `dtype`, which may be None."""
    if dtype is not None and (name := parse_dtype(dtype)) != "float32" and record.config.model.footprint.hidden:
        raise create_dtype_error(record.model, name)


def _parse_overrides(overrides: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    """Return the default config with `overrides`, and those of them that are dataset settings, without the prefix."""
    keys = [override.partition("=")[0] for override in overrides]
    for key, override in zip(keys, overrides, strict=True):
        if key not in _MACHINE_KEYS and (not key.startswith("dataset.") or key in _SPLIT_KEYS):
            raise UserError(f"refit uses the advised settings and makes no split: remove {override}")
    job, *others = compose_jobs(["dataset=file", *overrides, *["dataset.path=none"] * ("dataset.path" not in keys)])
    if others:
        raise UserError(f"refit expects one value per override; got {' '.join(overrides)}")
    names = [key.removeprefix("dataset.") for key in keys if key.startswith("dataset.")]
    return job.config, {name: getattr(job.config.dataset, name) for name in names}


def _load_log(record: Record, study_data: Dataset, overrides: dict[str, Any], log: Any, allow_smaller: bool) -> Dataset:
    """Read the log, with all its users, by the schema of `study_data`."""
    config = record.config.dataset
    data = load_later_dataset(config, get_input_schema(study_data, config), overrides, log)
    for note in get_dataset_notes(data.stats):
        err.print(note, style="dim")
    if not data.stats.learning_users:
        raise UserError(f"{data.name} has no interactions to train on")
    actual, expected = data.stats.interactions, record.data.interactions
    if actual < expected / 10 and not allow_smaller:
        raise UserError(
            f"{data.name} has {format_count(actual, 'interaction')} and the study {expected:,}, so it may be "
            "truncated. If it is complete, pass --allow-smaller"
        )
    if actual < 0.9 * expected:
        err.print(f"The settings were chosen on more interactions ({expected:,}).", style="yellow")
    return data
