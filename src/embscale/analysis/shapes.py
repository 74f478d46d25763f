"""The shape test: which rises and falls of a curve are significant, with Bonferroni's correction over width pairs."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from embscale.analysis.variance_model import Floats, LevelEstimates

ALPHA = 0.05
"""The family-wise error rate: the highest probability of any rise or fall that the true curve does not have."""
MAX_FLAT_RESOLUTION = 0.25
"""The fraction of the highest level above which a `resolution` makes a curve undetermined rather than flat."""

Name = Literal["logarithmic", "single-peak", "double-peak", "flat", "other", "undetermined"]
_NAMES: dict[str, Name] = {"": "flat", "+": "logarithmic", "+-": "single-peak", "+-+-": "double-peak"}
Ending = Literal["keeps rising", "levels off", "may fall"]


@dataclass(frozen=True)
class CurveShape:
    """The outcome of the shape test."""

    name: Name = "undetermined"
    moves: str = ""
    """A + for each rise and a - for each fall, in order."""
    peaks: tuple[int, ...] = ()
    valleys: tuple[int, ...] = ()
    """Indices of widths."""
    p_value: float | None = None
    """The p-value of the least certain move, corrected for the number of pairs."""
    resolution: float | None = None
    """The median difference that would just be significant."""
    ending: Ending | None = None
    """How a curve with one rise and no fall ends. It is logarithmic only if it keeps rising."""

    @property
    def label(self) -> str:
        """The name, or the ending where that is more specific."""
        return f"rises, then {self.ending}" if self.ending and self.name == "other" else self.name


def classify_shape(levels: LevelEstimates | None) -> CurveShape:
    """Return the shape of a curve with these `levels`: undetermined for None or fewer than three widths."""
    if levels is None or len(levels.values) < 3:
        return CurveShape()
    above = np.triu_indices(len(levels.values), 1)
    gains, pairs = levels.values - levels.values[:, None], len(above[0])
    p_values = np.minimum(2 * stdtr(levels.dof, -np.abs(gains) / levels.errors) * pairs, 1)
    resolution = float(np.median(levels.errors[above]) * stdtrit(levels.dof, 1 - ALPHA / 2 / pairs))

    signs = np.triu(np.sign(gains) * (p_values <= ALPHA), 1)
    rising, falling = _find_alternating_moves(signs, 1), _find_alternating_moves(signs, -1)
    first, spans = (1, rising) if len(rising) > len(falling) else (-1, falling)
    moves = "".join(islice(cycle("+-" if first > 0 else "-+"), len(spans)))
    if not moves and resolution > MAX_FLAT_RESOLUTION * levels.values.max():
        return CurveShape(resolution=resolution)
    turns: dict[str, list[int]] = {"+": [], "-": []}
    for move, (start, _), (_, end) in zip(moves, spans, spans[1:], strict=False):
        between = levels.values[start + 1 : end]
        turns[move].append(start + 1 + int(between.argmax() if move == "+" else between.argmin()))
    p_value = _find_weakest_p_value(np.triu(np.sign(gains), 1), p_values, first, len(spans)) if spans else None
    ending = _classify_ending(levels) if moves == "+" else None
    name = _NAMES.get(moves, "other") if ending in (None, "keeps rising") else "other"
    return CurveShape(name, moves, tuple(turns["+"]), tuple(turns["-"]), p_value, resolution, ending)


def _classify_ending(levels: LevelEstimates) -> Ending:
    """Return how the rising `levels` end. These tests are few, so smaller changes count than among all pairs."""
    n, identity = len(levels.values), np.eye(len(levels.values))

    def is_positive(contrast: Floats, alpha: float = ALPHA / 2) -> bool:
        error = np.sqrt(np.maximum(contrast @ levels.covariance @ contrast, 1e-24))
        return bool(contrast @ levels.values > error * stdtrit(levels.dof, 1 - alpha))

    def build_trend_contrast(start: int, stop: int) -> Floats:
        return np.asarray(np.polyfit(range(start, stop), identity[start:stop], 1)[0])

    if is_positive(identity[levels.values.argmax()] - identity[-1], ALPHA / (n - 1)):
        return "may fall"
    turn = n - max(-(-n // 3), 2)
    early, late = build_trend_contrast(0, turn + 1), build_trend_contrast(turn, n)
    return "levels off" if is_positive(early - late) and not is_positive(late) else "keeps rising"


def _find_alternating_moves(signs: Floats, direction: int) -> list[tuple[int, int]]:
    """Return the (start, end) indices of the longest chain of alternating `signs` that begins in `direction`.

    Ending each move as early as possible leaves the most widths for the next.
    """
    spans, start = [], 0
    for end in range(1, len(signs)):
        if len(origins := np.flatnonzero(signs[start:end, end] == direction)):
            spans.append((start + int(origins[-1]), end))
            start, direction = end, -direction
    return spans


def _find_weakest_p_value(signs: Floats, p_values: Floats, first: int, moves: int) -> float:
    """Return the lowest significance level at which a chain of `moves` moves, starting with `first`, remains."""

    def has_all_moves(alpha: float) -> bool:
        return len(_find_alternating_moves(signs * (p_values <= alpha), first)) >= moves

    alphas = np.unique(p_values[p_values <= ALPHA])
    return float(alphas[bisect_left(alphas, True, key=has_all_moves)])
