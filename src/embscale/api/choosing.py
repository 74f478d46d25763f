"""`embscale choose`: search settings on validation data, store the best model at each width, and advise one."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from numbers import Integral, Real

from embscale import tracking
from embscale.analysis.advice import Advice
from embscale.analysis.snapshot import StudySnapshot
from embscale.api.searching import run_search
from embscale.config.defaults import load_option
from embscale.config.jobs import Job, compose_jobs
from embscale.config.schema import Config, ModelConfig
from embscale.data.dataset import Dataset
from embscale.data.describe import describe_targets, get_dataset_notes, get_validation_error
from embscale.launch import summary
from embscale.launch.maintenance import refresh_study
from embscale.launch.planning import Plan, plan_sweep
from embscale.launch.pool import WorkerPool
from embscale.launch.signals import handle_termination_signals
from embscale.launch.sweep import execute_plan
from embscale.runtime.errors import UserError
from embscale.runtime.quantization import DTYPES, count_vector_bytes
from embscale.runtime.terminal import err, out, shorten_path
from embscale.search.split import select_split
from embscale.search.trial import Trial
from embscale.solvers.base import Problem
from embscale.study.record import DatasetSummary
from embscale.study.searched import Budget, SearchState
from embscale.study.store import Study

MAX_DIM = 256
"""The width budget if neither a width nor bytes are given."""

_MIN_REPORT_SECONDS = 4
_SEARCHED_KEYS = {
    *("model", "embedding_dim", "loss", "noise", "protocol", "optimizer", "scheduler"),
    *("experiment", "hydra", "cell", "callbacks"),
}
_ALLOWED_PROTOCOL_KEYS = ("protocol.top_k", "protocol.refit", "protocol.dtype")


def choose(
    overrides: Sequence[str], max_dim: int | None, max_bytes: int | None, minutes: float | None, start: float
) -> tuple[Study, Advice]:
    """Run the search, print its progress and result, and return the study and its advice on the dataset.

    Args:
        overrides: Hydra overrides, which include the dataset.
        max_dim: The largest embedding width. None is `MAX_DIM`, or no limit if `max_bytes` is given.
        max_bytes: The largest size of a stored vector, or None for no limit and no search of the data type.
        minutes: The time limit, or None for no limit.
        start: The `time.monotonic` value from which `minutes` counts.
    """
    if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes < math.inf):
        raise UserError(f"minutes must be a finite number above 0; got {minutes!r}")
    job = _compose_job(overrides)
    budget = _create_budget(job, max_dim, max_bytes)
    tracking.check_settings([job.config.logger], Study.from_path(job.config.study).path)
    with handle_termination_signals(), closing(WorkerPool(spare_workers=1)) as pool:  # a cell takes all cores
        pool.start_workers(1)
        config, data = _load_split(job)
        config = config.replace_values("trainer", threads=config.trainer.threads or pool.machine.cores)
        study = Study.create(config.study)
        out.print(summary.describe_dataset(DatasetSummary.from_dataset(data)))
        deadline = None if minutes is None else start + 60 * minutes - _reserve_report_seconds()
        with study.open_cache_directory() as cache_directory:
            problem = Problem.from_dataset(data, config.seed, config.trainer.threads or 1, cache_directory)
            memory = min(pool.machine.memory, (config.trainer.max_memory_gib or math.inf) * 2**30)
            state = run_search(study, config, data, problem, budget, memory, deadline)
            snapshot = _run_cells(Job(job.overrides, config), state, pool, deadline)
        study.clear_cache_directory()
    if not (advice := snapshot.advise_version(snapshot.versions[data.stats.source])):
        raise UserError(f"no model could be fitted: `embscale status {shorten_path(study.path)}` says why")
    run_ids = [record.run_id for record in state.find_cell_records(snapshot.records) if record]
    if note := tracking.get_sync_warning(study.path, run_ids):
        out.print(note, style="dim")
    summary.print_frontier(advice)
    summary.write_figures(snapshot, advice.curves, report=True)
    summary.print_advice(advice)
    return study, advice


def _compose_job(overrides: Sequence[str]) -> Job:
    """Return the one job of `overrides`, or raise a `UserError` if they sweep or set what the search tunes."""
    keys = {_get_key(text): text for text in overrides}
    for key, text in keys.items():
        if key.replace("/", ".").partition(".")[0] in _SEARCHED_KEYS and key not in _ALLOWED_PROTOCOL_KEYS:
            raise UserError(f"choose searches the models and their settings: remove {text}, or use `embscale train`")
    defaults = {"study": "multirun/choose", "logger": "wandb" if any(k.startswith("logger.") for k in keys) else "none"}
    jobs = compose_jobs([*overrides, *(f"{key}={value}" for key, value in defaults.items() if key not in keys)])
    if len(jobs) > 1:
        raise UserError(f"choose expects one value per override; these overrides expand to {len(jobs)} runs")
    return jobs[0]


def _get_key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _is_overridden(job: Job, key: str) -> bool:
    return key in map(_get_key, job.overrides)


def _create_budget(job: Job, max_dim: int | None, max_bytes: int | None) -> Budget:
    """Return the budget for the limits `max_dim` and `max_bytes`, in the one type that `job` sets if it sets any."""
    for name, value in (("max_dim, the width budget,", max_dim), ("max_bytes, the size of a vector,", max_bytes)):
        if value is not None and (isinstance(value, bool) or not (isinstance(value, Integral) and value > 0)):
            raise UserError(f"{name} must be a positive integer; got {value!r}")
    dtype = job.config.protocol.dtype or "float32"
    if not max_bytes:
        return Budget(int(max_dim or MAX_DIM), None, (dtype,))
    budget = Budget(
        max_dim and int(max_dim), int(max_bytes), (dtype,) if _is_overridden(job, "protocol.dtype") else DTYPES
    )
    if not budget.list_max_dims():
        raise UserError(f"max_bytes={max_bytes} is below the {count_vector_bytes(1, dtype)} bytes of one {dtype} value")
    return budget


def _load_split(job: Job) -> tuple[Config, Dataset]:
    """Return the config and the dataset under the selected split, and print which split that is and why.

    A split that follows the times, also a predefined one, sets `protocol.refit`, unless `job` overrides it.
    """
    config = job.config
    is_explicit = _is_overridden(job, "dataset.split") or config.dataset.split != "random"
    split, data, explanation = select_split(config.dataset, is_explicit)
    for note in (*get_dataset_notes(data.stats), explanation, *describe_targets(config.dataset, data.stats)):
        err.print(note, style="dim")
    if message := get_validation_error(data):
        raise UserError(message)
    if not _is_overridden(job, "protocol.refit"):
        config = config.replace_values("protocol", refit=data.events is not None and data.events.times is not None)
    return config.replace_values("dataset", split=split), data


def _reserve_report_seconds() -> float:
    """Do the report's start-up work now, and return the time to reserve for the rest of it.

    The two take about as long, so the reserve grows on a slow or busy machine.
    """
    start = time.monotonic()
    from embscale.report.drawing import start_renderer  # Altair is slow to load

    start_renderer()
    return max(time.monotonic() - start, _MIN_REPORT_SECONDS)


def _run_cells(job: Job, state: SearchState, pool: WorkerPool, deadline: float | None) -> StudySnapshot:
    """Run the cells of `state`, with the other settings of `job`, on `pool`, and return the study's snapshot.

    Under a `deadline` the widths run in descending order of validation score, and those after the first that no
    longer fit are removed from the stored state.
    """

    def plan_cells(trials: Iterable[Trial]) -> Plan:
        cells = ((trial, dtype) for trial in trials for dtype in state.budget.list_dtypes(trial.dim or 0))
        return plan_sweep([Job(job.overrides, _build_cell_config(job.config, *cell)) for cell in cells], pool)

    trials = [Trial(**cell) for cell in state.cells]
    if deadline is None:
        return execute_plan(plan_cells(trials), pool).snapshot
    best, *others = sorted(trials, key=lambda trial: -trial.score)
    snapshot, skipped_dims = execute_plan(first := plan_cells([best]), pool).snapshot, []
    for trial in others:
        planned = plan_cells([trial])
        if not planned.missing or time.monotonic() + trial.seconds * state.has_refit < deadline:
            snapshot = execute_plan(planned, pool).snapshot
        else:
            skipped_dims.append(trial.dim or 0)
    if not skipped_dims:
        return snapshot
    state.cells = [cell for cell in state.cells if cell["dim"] not in skipped_dims]
    state.notes.append(f"The time limit left width {', '.join(map(str, sorted(skipped_dims)))} untested")
    state.write(first.study.get_search_path(first.cells[0].data.source))
    return refresh_study(first.study)


def _build_cell_config(config: Config, trial: Trial, dtype: str) -> Config:
    model = ModelConfig.model_validate(load_option("model", trial.family) | trial.settings | {"dim": trial.dim})
    config = config.replace_values("protocol", dtype=None if dtype == "float32" else dtype)
    return config.model_copy(update={"model": model})
