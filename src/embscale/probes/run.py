"""Running a probe: composing and training its cells, measuring them, and storing the results."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import pandas as pd

from embscale.config.defaults import format_overrides, get_non_default_settings, load_option
from embscale.config.jobs import Job, compose_jobs, get_axis_name
from embscale.launch.planning import plan_sweep
from embscale.launch.pool import WorkerPool
from embscale.launch.sweep import launch_sweep, prepare_study
from embscale.probes.probe import Probe
from embscale.report.drawing import save_figure
from embscale.report.figure import Figure, wrap_panels
from embscale.report.probed import ProbeResult
from embscale.runtime.errors import UserError
from embscale.runtime.files import write_text
from embscale.study.cell import Cell


def run_probe(
    name: str, probe: Probe, overrides: Sequence[str], config_dir: str | None
) -> Iterator[tuple[ProbeResult, Path]]:
    """Run `probe`, and yield a result with its figure's path for each dataset and setting that `overrides` sweep."""
    jobs = _compose_jobs(name, probe, overrides, config_dir)
    with closing(WorkerPool()) as pool:
        planned = plan_sweep(jobs, pool, will_run=False)
    cells, datasets = planned.cells, planned.datasets
    marked = {data.stats.fingerprint for data in datasets if data.noisy is not None and data.noisy.any()}
    if probe.noise != "unused" and not all(
        cell.config.noise.ratio or cell.data.fingerprint in marked for cell in cells
    ):
        raise UserError(f"probe {name} compares clean pairs with noisy ones: pass a noise.ratio above 0")
    if probe.noise == "edges" and any(cell.config.noise.kind == "swapped" for cell in cells):
        raise UserError(f"probe {name} is about noise in the graph: pass noise.kind=uniform or noise.kind=popularity")
    subjects = _group_cells(name, probe, cells)
    study = prepare_study(planned)
    if probe.trains and (
        unfinished := [record for record in launch_sweep(jobs, WorkerPool()).records if record.status != "done"]
    ):
        raise UserError(
            f"probe {name} needs {unfinished[0].label}, which is {unfinished[0].status}: {unfinished[0].message}"
        )

    user_overrides = [text for text in overrides if not text.startswith(("study=", "logger", "trainer.threads="))]
    study.probes.mkdir(exist_ok=True)
    for subject in subjects:
        first, settings = subject[0], format_overrides(_get_settings(probe, subject))
        stem = f"{name}-{hashlib.sha256(f'{first.data.source} {settings}'.encode()).hexdigest()[:8]}"
        labels = [
            {"model": c.config.model.name, "dim": c.config.model.dim, "seed": _format_replicate(c)} for c in subject
        ]
        table = pd.DataFrame(
            label | row for cell, label in zip(subject, labels, strict=True) for row in probe.measure(cell)
        )
        checks, panels = probe.conclude(table)
        title = f"{probe.title} · {first.data.name} {settings}"
        figure = Figure(stem, title, probe.caption, wrap_panels(panels, 2 if len(panels) == 4 else 3))
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        probed = ProbeResult(
            probe=name, dataset=first.data.name, overrides=user_overrides, checks=checks, figure=figure, table=rows
        )
        write_text(study.probes / f"{stem}.json", probed.model_dump_json())
        save_figure(figure, [path := study.probes / f"{stem}.png"])
        yield probed, path


def _compose_jobs(name: str, probe: Probe, overrides: Sequence[str], config_dir: str | None) -> list[Job]:
    """Return the jobs of all models of `probe`, with `overrides` applied over the probe's defaults."""
    overrides_by_key = {_get_override_key(text): text for text in overrides}
    models = overrides_by_key.pop("model", None)
    if models and set(models.partition("=")[2].split(",")) != set(probe.models):
        raise UserError(f"probe {name} is about {' and '.join(probe.models)}: remove {models}")
    if refused := [
        key for key in overrides_by_key if key.startswith(("hydra", "experiment", "cell", "trainer.keep_weights"))
    ]:
        raise UserError(f"a probe trains its own cells on this machine and keeps their weights: remove {refused[0]}")
    shared = ["seed=1,2,3", "trainer.keep_weights=all", *["noise.ratio=0.1"] * (probe.noise != "unused")]
    model_keys = {model: {f"model.{key}" for key in load_option("model", model)} for model in probe.models}
    jobs = []
    for model, defaults in probe.models.items():
        others = set().union(*model_keys.values()) - model_keys[model]
        merged = {_get_override_key(text): text for text in (f"model={model}", *shared, *defaults)} | overrides_by_key
        jobs += compose_jobs([text for key, text in merged.items() if key not in others], config_dir)
    return jobs


def _group_cells(name: str, probe: Probe, cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group `cells` by the figure that they belong to."""
    fixed: dict[str, dict[str, object]] = {}
    for model in (cell.config.model for cell in cells):
        arguments = {key: value for key, value in model.arguments.items() if key not in probe.axes}
        if swept := [key for key, value in fixed.setdefault(model.name, arguments).items() if arguments[key] != value]:
            raise UserError(f"probe {name} cannot compare values of model.{swept[0]}: run it once for each")
    subjects: dict[str, list[Cell]] = {}
    for cell in cells:
        subjects.setdefault(repr([cell.data.source, _get_conditions(probe, cell)]), []).append(cell)
    return list(subjects.values())


def _get_conditions(probe: Probe, cell: Cell) -> dict[str, object]:
    """Return the non-default noise and training settings of `cell` that `probe` depends on."""
    prefixes = ("noise.", *("loss.", "protocol.", "trainer.") * probe.trains)
    changed_keys = {"protocol.name" if key == "protocol" else key for key in get_non_default_settings(cell.config)}
    settings = {
        key: value
        for key, value in cell.create_record().settings.items()
        if key in changed_keys or key.split(".")[0] in changed_keys
    }
    return {key: value for key, value in settings.items() if key.startswith(prefixes) and value is not None}


def _get_settings(probe: Probe, subject: Sequence[Cell]) -> dict[str, object]:
    """Return the settings that identify the result of the cells `subject` on one dataset. Seeds are not among them."""
    settings = _get_conditions(probe, subject[0])
    for model in (cell.config.model for cell in subject):
        defaults, arguments = load_option("model", model.name), model.arguments.items()
        settings |= {
            f"model.{key}": value for key, value in arguments if key not in probe.axes and value != defaults[key]
        }
    return settings | {"model.dim": ",".join(map(str, sorted({cell.config.model.dim for cell in subject})))}


def _format_replicate(cell: Cell) -> str:
    return f"{cell.config.seed}/{cell.config.dataset.split_seed}"


def _get_override_key(override: str) -> str:
    return get_axis_name(override.partition("=")[0])
