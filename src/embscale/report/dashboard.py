"""A study's curves in Weights & Biases: a run per curve and seed, and a workspace that plots their means."""

import hashlib
import re
import unicodedata
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from embscale import tracking
from embscale.analysis.curves import Curve
from embscale.config.schema import LoggerConfig
from embscale.study.record import TEST

_PREFIX = "curves"
_SYMBOLS = ("So", "Sk", "Sm", "Sc", "Cs")  # which a workspace's name may not hold, + and = among them


@dataclass(frozen=True)
class DashboardVersion:
    """The runs of one publication. Each has new ones: W&B can neither rewrite a run nor reuse a deleted one's id."""

    name: str
    run_ids: list[str]
    entity: str
    """The W&B entity of the runs, or an empty string if they are offline."""


def publish_curves(curves: Sequence[Curve], logger: LoggerConfig, study: Path) -> DashboardVersion:
    """Log a run per curve and seed of `curves` with `logger`, and return their version.

    Offline runs of an earlier version in the directory `study` are discarded.
    """
    tracking.discard_offline_runs(study, _PREFIX)
    version, run_ids, entity = uuid.uuid4().hex[:10], [], ""
    for index, curve in enumerate(curves, 1):
        variant = tracking.filter_public_settings(curve.variant)
        label = replace(curve, variant=variant).label + f" #{index}" * (variant != curve.variant)
        config = {"edition": version, "curve": label, "dataset": curve.dataset}
        for replicate_number, replicate in enumerate(dict.fromkeys(run.replicate for run in curve.done), 1):
            run_ids.append(f"{_PREFIX}{version}x{index}x{replicate_number}")
            name = f"{curve.dataset} {label} ({replicate_number})"
            run = tracking.WandbRun(logger, study, run_ids[-1], name=name, job_type="curve", config=config)
            for step, cell in enumerate(cell for cell in curve.done if cell.replicate == replicate):
                run.log_metrics({"dim": cell.dim, _format_metric_key(curve): cell.values[TEST]}, step)
            entity = run.entity
            run.finish({})
    return DashboardVersion(version, run_ids, entity)


def build_workspace(
    curves: Sequence[Curve], version: DashboardVersion, name: str, project: str
) -> workspaces.Workspace:
    """Return the workspace `name` in `project`, with a section per dataset and a panel per model of `curves`.

    It shows the runs of `version`. A panel cannot filter runs, so each has a metric of its own.
    """
    run_count = len(version.run_ids)  # a panel's default is the first ten, whether they have its metric or not
    sections: dict[str, dict[str, panels.LinePlot]] = {}
    for curve in curves:
        sections.setdefault(curve.dataset, {})[curve.model] = panels.LinePlot(
            title=f"{curve.dataset} · {curve.model}",
            x="dim",
            y=[_format_metric_key(curve)],
            log_x=True,
            title_x="width",
            title_y="test NDCG@20",
            groupby="curve",
            groupby_aggfunc="mean",
            groupby_rangefunc="stderr",
            aggregate=True,
            max_runs_to_show=run_count,
        )
    return workspaces.Workspace(
        entity=version.entity,
        project=project,
        name="".join("_" if unicodedata.category(char) in _SYMBOLS else char for char in name),
        settings=workspaces.WorkspaceSettings(max_runs=run_count),
        sections=[
            workspaces.Section(name=dataset, panels=list(plots.values()), is_open=True)
            for dataset, plots in sections.items()
        ],
        runset_settings=workspaces.RunsetSettings(filters=workspaces.And(workspaces.Config("edition") == version.name)),
    )


def _format_metric_key(curve: Curve) -> str:
    """Return the metric name of `curve`, in the letters, digits and underscores that W&B's panels accept."""
    name = f"{curve.dataset} {curve.model}"
    return f"ndcg20_{re.sub(r'[^A-Za-z0-9]', '_', name)}_{hashlib.sha256(name.encode()).hexdigest()[:4]}"
