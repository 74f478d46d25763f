"""Families of models, each with the setting that validation picks at every width."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from embscale.analysis.curves import Curve
from embscale.analysis.selection import select_per_width


def iter_tuned_curves(curves: Sequence[Curve]) -> Iterator[Curve]:
    """Yield a curve per model, dataset and noise ratio of `curves`. The ratio becomes part of the dataset's name."""
    grids = defaultdict(list)
    for curve in curves:
        grids[curve.dataset, float(curve.settings.get("noise.ratio", 0)), curve.model].append(curve)
    for (dataset, noise, _), grid in sorted(grids.items()):
        runs = [run for selection in select_per_width(grid) for run in selection.curve.done]
        name = f"{dataset}, {noise:.0%} noise" if noise else dataset
        yield replace(grid[0], dataset=name, variant={}, settings={}, runs=runs)
