"""From a sweep's jobs to its validated cells, and which of them the study lacks. Nothing is written to the study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from embscale.config.defaults import format_overrides
from embscale.config.jobs import Job
from embscale.config.section import flatten_settings
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.describe import get_dataset_notes, get_validation_error
from embscale.data.noise import check_noise_capacity
from embscale.launch.executor import Executor
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.study.record import DatasetSummary, Record
from embscale.study.store import Study

_IDENTITY_KEYS = (
    *("model", "embedding_dim", "loss", "optimizer", "scheduler", "dataset", "protocol", "noise", "seed"),
    *("experiment", "callbacks"),
)


@dataclass(frozen=True)
class Plan:
    """The cells of a sweep, and their state in `study`."""

    study: Study
    cells: list[Cell]
    """The distinct cells, narrowest first so that every curve grows from the start."""
    missing: list[Cell]
    """The cells that have to run."""
    stored: dict[str, Record]
    """Every record in the study, by cell id."""
    datasets: list[Dataset]
    """The datasets that were read. Cells named by `cell=` use the study's own copy."""
    warnings: list[str]
    """Notes on how the files and the settings were interpreted."""
    by_job: list[str]
    """The id of each job's cell."""


def plan_sweep(jobs: Sequence[Job], executor: Executor, will_run: bool = True) -> Plan:
    """Return the plan for `jobs`, or raise a `UserError` for any error that can be found before training.

    `executor` inspects the models and checks the devices. It starts its workers early if `will_run`.
    """
    if len({job.config.study for job in jobs}) > 1:
        raise UserError("study cannot be swept: a launch adds to one study")
    study = Study.from_path(jobs[0].config.study)
    records, unreadable = study.read_contents()
    done_overrides = {frozenset(record.overrides) for record in records if record.status == "done"}
    likely_missing = sum(frozenset(job.overrides) not in done_overrides for job in jobs)
    executor.start_workers(likely_missing if will_run else min(likely_missing, 1))

    new_jobs = [job for job in jobs if not job.config.cell]
    datasets, summaries = _read_datasets(new_jobs)
    new_cells = _create_cells(new_jobs, summaries, executor)
    warnings = [note for data in datasets for note in get_dataset_notes(data.stats)]
    warnings += _describe_inactive_settings(new_jobs, new_cells)
    remaining = iter(_apply_stored_ids(new_cells, records))
    job_cells = [_load_stored_cell(job, study) if job.config.cell else next(remaining) for job in jobs]

    distinct: dict[str, Cell] = {}
    for cell in job_cells:
        first = distinct.get(cell.id, cell)
        distinct[cell.id] = replace(first, config=first.config.add_cutoffs(cell.config.protocol.top_k))
    for newer in (cell for cell in unreadable if cell.is_newer and cell.id in distinct):
        raise UserError(f"{newer.id} is in the study, but {newer.reason}")
    cells = sorted(distinct.values(), key=lambda cell: cell.config.model.dim)
    stored = {record.id: record for record in records}
    missing_ids = {cell.id for cell in cells if not cell.is_finished(stored.get(cell.id))}
    is_uninspected = [
        cell.id in missing_ids and (cell.needs_weights or not cell.config.has_user_code) for cell in cells
    ]
    cells = _inspect_cells(cells, is_uninspected, executor)
    missing = [cell for cell in cells if cell.id in missing_ids]
    for cell in missing:
        executor.check_cell(cell)
    return Plan(study, cells, missing, stored, datasets, list(dict.fromkeys(warnings)), [cell.id for cell in job_cells])


def _create_cells(jobs: Sequence[Job], summaries: Sequence[DatasetSummary], executor: Executor) -> list[Cell]:
    """Return each job's cell. One with user code is inspected, since its id covers that code and its defaults."""
    cells = [Cell.from_config(job.config, data, job.overrides) for job, data in zip(jobs, summaries, strict=True)]
    cells = _inspect_cells(cells, [cell.config.has_user_code for cell in cells], executor)
    return [
        Cell.from_config(cell.config, cell.data, cell.overrides) if cell.config.has_user_code else cell
        for cell in cells
    ]


def _read_datasets(jobs: Sequence[Job]) -> tuple[list[Dataset], list[DatasetSummary]]:
    """Return the distinct datasets of `jobs`, each read once, and the summary of each job's dataset."""
    keys = [job.config.dataset.model_dump_json() for job in jobs]
    datasets = {key: load_dataset(job.config.dataset) for key, job in dict(zip(keys, jobs, strict=True)).items()}
    for data in datasets.values():
        if error := get_validation_error(data):
            raise UserError("\n".join([*get_dataset_notes(data.stats), error]))
    for key, noise in dict.fromkeys(zip(keys, (job.config.noise for job in jobs), strict=True)):
        check_noise_capacity(datasets[key], noise)
    summaries = {key: DatasetSummary.from_dataset(data) for key, data in datasets.items()}
    return list(datasets.values()), [summaries[key] for key in keys]


def _inspect_cells(cells: Sequence[Cell], is_selected: Sequence[bool], executor: Executor) -> list[Cell]:
    """Return `cells`, with the selected ones checked and completed. Cells that differ only in `seed` share that."""
    keys = [
        (cell.data, cell.config.model_dump_json(exclude={"seed"})) if selected else None
        for cell, selected in zip(cells, is_selected, strict=True)
    ]
    distinct = {key: cell for key, cell in zip(keys, cells, strict=True) if key}
    configs = dict(zip(distinct, executor.inspect_models(list(distinct.values())), strict=True)) if distinct else {}
    return [
        replace(cell, config=configs[key].model_copy(update={"seed": cell.config.seed})) if key else cell
        for key, cell in zip(keys, cells, strict=True)
    ]


def _apply_stored_ids(cells: Sequence[Cell], records: Sequence[Record]) -> list[Cell]:
    """Return `cells` with the ids that `records` have for them. Older ids also covered inactive settings."""
    stored_ids = {
        (r.curve, r.dim, r.seed, r.data.fingerprint): r.id for r in sorted(records, key=lambda r: r.status == "done")
    }
    cell_ids = (stored_ids.get((c.curve, c.config.model.dim, c.config.seed, c.data.fingerprint), c.id) for c in cells)
    return [
        cell if cell_id == cell.id else replace(cell, id=cell_id) for cell, cell_id in zip(cells, cell_ids, strict=True)
    ]


def _load_stored_cell(job: Job, study: Study) -> Cell:
    """Return the cell of `study` that the `cell=` of `job` names."""
    for override in job.overrides:
        key = override.lstrip("+~").partition("=")[0]
        is_identity_key = (
            key.partition(".")[0] in _IDENTITY_KEYS
            or key.removeprefix("trainer.") in job.config.trainer.dump_identity_settings()
        )
        if is_identity_key and key != "protocol.top_k":
            raise UserError(f"cell= trains a stored cell with its stored settings and data: remove {override}")
    record = study.get_cell_directory(str(job.config.cell)).load_record()
    if not isinstance(record, Record):
        cause = record.reason if record else "see the `cell` column of its results.csv"
        raise UserError(f"{study.path} has no usable cell {job.config.cell}: {cause}")
    study.load_dataset(record.data.fingerprint)
    return Cell.from_record(record, job.config, job.overrides)


def _describe_inactive_settings(jobs: Sequence[Job], cells: Sequence[Cell]) -> Iterator[str]:
    """Yield a warning for the overrides of `jobs` that have no effect on their `cells`."""
    for job, cell in zip(jobs, cells, strict=True):
        if cell.config is job.config:
            continue
        requested, used = (dict(flatten_settings(source.config.dump_identity_settings())) for source in (job, cell))
        overridden = {text.lstrip("+").partition("=")[0] for text in job.overrides}
        changed = {key.removesuffix(".name"): value for key, value in requested.items() if used.get(key) != value}
        inactive = {key: value for key, value in changed.items() if key in overridden and not key.startswith("model")}
        if inactive:
            subject = f"{cell.config.model.name} with {cell.data.name}"
            yield f"{format_overrides(inactive)} has no effect on {subject}, and is ignored"
    kinds = [text for job in jobs for text in job.overrides if text.startswith("noise.kind=")]
    if kinds and not any(job.config.noise.ratio for job in jobs):
        yield f"{kinds[0]} has no effect without a noise.ratio above 0"
