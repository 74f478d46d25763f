"""The rows of a comparison: which curves, at which widths, and which of them is the baseline."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.matching import get_selectable_settings, matches_value
from embscale.analysis.selection import select_best, select_per_width, select_width
from embscale.config.defaults import format_overrides
from embscale.runtime.errors import UserError
from embscale.study.results import parse_settings

_DIM_KEYS = ("model.dim", "embedding_dim", "dim")


@dataclass(frozen=True)
class Method:
    """A curve at one width."""

    curve: Curve
    dim: int

    @property
    def runs(self) -> list[CellResult]:
        return [run for run in self.curve.done if run.dim == self.dim]


def select_methods(curves: Sequence[Curve], dims: Sequence[int], is_tuned: bool) -> list[Method]:
    """Return each of `curves` at each of `dims` that it has, or at its best width on validation if `dims` is empty.

    With `is_tuned`, each model and loss keeps only the curve that is best on validation.
    """
    families: dict[object, list[Curve]] = {}
    for index, curve in enumerate(curves):
        families.setdefault((curve.model, curve.loss) if is_tuned else index, []).append(curve)
    methods = []
    for family in families.values():
        at_dims = {best.cell.dim: best for best in select_per_width(family)} if dims else {}
        for best in filter(None, [*map(at_dims.get, dims)] or [select_best(family)]):
            curve = next(curve for curve in family if curve.settings == best.curve.settings)
            methods.append(Method(curve, best.widths.best))
    return methods


def parse_overrides(overrides: str | Sequence[str]) -> dict[str, str]:
    """Return the settings in `overrides`, which are `KEY=VALUE` words or a model's name."""
    try:
        words = [
            word for text in ([overrides] if isinstance(overrides, str) else overrides) for word in shlex.split(text)
        ]
    except ValueError as error:
        raise UserError(f"--baseline {overrides} cannot be parsed: {error}") from None
    return parse_settings(word.lstrip("+") if "=" in word else f"model={word}" for word in words)


def select_baseline(
    curves: Sequence[Curve], methods: Sequence[Method], overrides: Mapping[str, str], dims: Sequence[int]
) -> Method | None:
    """Return the method that has the settings `overrides`, or None if none of `curves` has them.

    Among several, the default loss and then the fewest non-default settings win, so `model=bpr` is plain BPR, and
    then the best on validation. The curves of `methods` come before others. The width is that of `overrides`, or
    else the first of `dims`, or else the best. Without `overrides`, BPR is preferred.
    """
    settings = {key: value for key, value in overrides.items() if key not in _DIM_KEYS}
    text = next((overrides[key] for key in _DIM_KEYS if key in overrides), str(dims[0]) if dims else None)
    if text is not None and not text.isdecimal():
        raise UserError(f"the width in --baseline must be a positive integer, not {text!r}")

    def get_sort_key(method: Method) -> tuple[object, ...]:
        curve, is_listed = method.curve, any(method.curve is other.curve for other in methods)
        level = select_width(curve.filter_runs(lambda run: run.dim == method.dim)).level
        return curve.model != "bpr", curve.loss != "default", not is_listed, len(curve.settings), -level

    matches = [curve for curve in curves if _has_settings(curve, settings)]
    return min(select_methods(matches, [int(text)] if text else [], False), key=get_sort_key, default=None)


def describe_curves(curves: Sequence[Curve]) -> str:
    """Return the overrides and widths of the first ten of `curves`, for an error message."""
    texts = (f"model={c.model} {format_overrides(c.settings)}".strip() + f" at {c.dims}" for c in curves[:10])
    return "; ".join(texts) + "; ..." * (len(curves) > 10)


def _has_settings(curve: Curve, requested: Mapping[str, str]) -> bool:
    actual = get_selectable_settings(record) if (record := curve.done[0].record) else {}
    return all(key in actual and matches_value(actual[key], text) for key, text in requested.items())
