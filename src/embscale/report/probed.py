"""A probe's results, as a study stores them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError

from embscale.analysis.variance_model import compute_mean_and_margin
from embscale.report.figure import Figure
from embscale.runtime.errors import UserError


class Check(BaseModel):
    """A statement, and a number that must lie between `low` and `high` if it is true."""

    statement: str
    measure: str
    value: float | None
    margin: float | None
    """Half a 95% interval over seeds."""
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_seeds(cls, statement: str, measure: str, by_seed: ArrayLike, **bounds: float) -> Self:
        """Return the check of `statement` by the mean of `by_seed`, the `measure` for each seed, against `bounds`."""
        interval = compute_mean_and_margin(np.array(by_seed, float).reshape(1, -1))
        value, margin = (float(part[0]) if np.isfinite(part[0]) else None for part in interval)
        return cls(statement=statement, measure=measure, value=value, margin=margin, **bounds)

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not tested"
        least, most = self.value - (self.margin or 0), self.value + (self.margin or 0)
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        if low <= least and most <= high:
            return "holds"
        return "does not hold" if most < low or least > high else "undecided"

    def format_cells(self) -> list[str]:
        """Return the statement, measure, value, bounds and verdict as text."""
        measured = "" if self.value is None else f"{self.value:.4g}" + (f" ± {self.margin:.2g}" if self.margin else "")
        bounds_text = ", ".join(
            f"{sign} {end:g}" for sign, end in (("≥", self.low), ("≤", self.high)) if end is not None
        )
        return [self.statement, self.measure, measured, bounds_text, self.verdict]


class ProbeResult(BaseModel):
    """The checks and the figure that one probe stored in a study."""

    probe: str
    dataset: str
    overrides: list[str]
    """The arguments of `embscale probe` that reproduce it."""
    checks: list[Check]
    figure: Figure
    table: list[dict[str, float | str | None]]
    """Every measurement."""

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the probe's rows of `checks.csv`."""
        for check in self.checks:
            yield {"probe": self.figure.name, "dataset": self.dataset, **dict(check), "verdict": check.verdict}


def read_probes(directory: Path) -> list[ProbeResult]:
    """Return the results stored in `directory`. Raises UserError for a file that is not one."""
    results = []
    for path in sorted(directory.glob("*.json")):
        try:
            results.append(ProbeResult.model_validate_json(path.read_bytes()))
        except ValidationError:
            raise UserError(f"{path} is not a probe's result: remove it, or run that probe again") from None
    return results
