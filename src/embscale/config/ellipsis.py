"""Expanding a sweep such as `2,4,...,65536`."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from typing import Any

from embscale.runtime.errors import UserError

ELLIPSIS = "..."
MAX_TERMS = 256
WIDTH_KEYS = ("model.dim", "embedding_dim")


def expand_ellipsis(key: str, values: Sequence[Any]) -> list[Any]:
    """Return the `values` of `key` with each `...` filled in by the ratio or the step of the terms before it.

    Where both rules fit, widths and terms a factor of ten apart (1e-4,1e-3) take the ratio, and others the step. A
    third term removes the ambiguity.
    """
    override = f"{key}={','.join(map(str, values))}"
    terms: list[Any] = []
    explicit_count = 0  # the number of terms given since the previous `...`
    for index, value in enumerate(values):
        if value != ELLIPSIS:
            terms.append(value)
            explicit_count += 1
            continue
        bounds = [*terms[-min(explicit_count, 3) :], *values[index + 1 : index + 2]]
        if explicit_count < 2 or index + 1 == len(values) or any(type(term) not in (int, float) for term in bounds):
            raise UserError(f"{override}: `...` needs two numbers before it and one after, as in 2,4,...,256")
        terms += _interpolate_terms(override, bounds[:-1], bounds[-1], prefer_ratio=key in WIDTH_KEYS)
        explicit_count = 0
    return terms


def _interpolate_terms(override: str, leading_terms: list[float], last: float, prefer_ratio: bool) -> list[float]:
    """Return the terms strictly between `leading_terms` and `last`. `override` is for error messages."""
    number_type = int if all(type(term) is int for term in (*leading_terms, last)) else float
    start, end = [Fraction(str(term)) for term in leading_terms], Fraction(str(last))
    direction = start[-1] - start[-2]
    if direction * (end - start[-1]) <= 0:
        raise UserError(f"{override}: the terms before `...` do not move toward {last}")

    prefer_ratio = prefer_ratio or start[-1] in (start[-2] * 10, start[-2] / 10)
    # A rule that fits all three terms wins. If none does, the first term is not in the series, as in 0,1,10,...
    rules = [ratio for ratio in (prefer_ratio, not prefer_ratio) if not ratio or start[-2] * start[-1] > 0]
    rules = [r for r in rules if len(start) == 3 and _get_next_term(start[0], start[1], r) == start[2]] or rules
    failures = []
    for ratio in rules:
        terms = [start[-1]]
        for term in islice(_iter_terms(start[-2], start[-1], ratio), MAX_TERMS):
            if number_type is int and term.denominator != 1:
                break
            if term == end:
                return [number_type(term) for term in terms[1:]]
            if direction * (term - end) > 0:
                rule = "ratio" if ratio else "step"
                failures.append(f"by {rule}, the nearest ends are {number_type(terms[-1])} and {number_type(term)}")
                break
            terms.append(term)
        else:
            failures.append(f"by {'ratio' if ratio else 'step'}, it would take over {MAX_TERMS} terms")
    raise UserError(f"{override} does not reach {last}: {'; '.join(failures) or 'its terms are not integers'}")


def _get_next_term(before: Fraction, term: Fraction, ratio: bool) -> Fraction | None:
    """Return the term after `before` and `term`, in a geometric series if `ratio`, else an arithmetic one."""
    if not ratio:
        return 2 * term - before
    return term * term / before if before else None


def _iter_terms(before: Fraction, term: Fraction, ratio: bool) -> Iterator[Fraction]:
    while (following := _get_next_term(before, term, ratio)) is not None:
        before, term = term, following
        yield term
