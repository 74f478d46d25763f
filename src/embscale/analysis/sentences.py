"""The text of an `Advice`: its headline, its details and its caveats."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from embscale.analysis.contrasts import Contrast, estimate_user_score
from embscale.analysis.curves import FLAGS, UNREACHABLE, Curve
from embscale.analysis.selection import SUFFICIENT_FRACTION
from embscale.config.defaults import format_overrides
from embscale.runtime.quantization import count_vector_bytes
from embscale.runtime.terminal import format_count, format_size
from embscale.serving.new_users import MAX_REGRESSION_DIM
from embscale.study.record import TEST, Record
from embscale.study.results import compute_served_bytes

if TYPE_CHECKING:
    from embscale.analysis.advice import Advice

MAX_LISTED_SETTINGS = 4
"""The number of a searched model's tuned settings above which they are counted instead of listed."""
MIN_HIT_USERS = 30
"""The number of users with a hit below which the normal approximation of an interval is poor."""
MIN_UNREACHABLE_FRACTION = 0.01
"""The fraction of unreachable test pairs from which a caveat names it."""


def format_headline(advice: "Advice") -> str:
    """Return one sentence with the model, the vector and the test score of `advice`."""
    curve, score = advice.selection.curve, advice.score
    seed_count = len(curve.list_done_runs(advice.dim))
    if score.margin is None:
        scope = "from one seed, with no interval"
    else:
        scope = f"(95% interval over {format_count(seed_count, 'seed') if seed_count > 1 else 'users, from one seed'})"
    model = curve.model + f" loss={curve.loss}" * (curve.loss != "default")
    vector = _format_vector(advice, advice.dim, advice.dtype)
    return f"On {curve.data}, use {model} at {vector}, with test NDCG@20 {score} {scope}."


def format_short_name(advice: "Advice", curve: Curve) -> str:
    """Return the model of `curve` and its settings, without those that the search of `advice` tuned."""
    return f"{curve.model} {format_overrides(_get_listed_settings(advice, curve))}".strip()


def omit_tuned_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return `settings` without those of the model if they are more than `MAX_LISTED_SETTINGS`."""
    others = {key: value for key, value in settings.items() if not key.startswith("model.")}
    return others if len(settings) - len(others) > MAX_LISTED_SETTINGS else dict(settings)


def format_popularity_warning(advice: "Advice", popularity: Contrast | None) -> str | None:
    """Return a sentence unless `advice` is ahead of `popularity` by 1% and by more than the paired margin."""
    if not popularity:
        return None
    difference = popularity.difference
    if difference.value > (1 - SUFFICIENT_FRACTION) * advice.score.value and not difference.is_tie:
        return None
    clearly = "clearly " * bool(difference.value > 0)
    return f"It does not {clearly}beat recommending the most popular items, {_format_contrast(popularity)}."


def iter_details(advice: "Advice") -> Iterator[str]:
    """Yield the reason for the width of `advice`, its settings, its cell and size, and its contrasts."""
    widths, curve, cell = advice.selection.widths, advice.selection.curve, advice.selection.cell
    reason = "the best" if advice.dim == widths.best else f"the narrowest within 1% of the best ({widths.best:,})"
    yield f"{'That width and type are' if advice.has_byte_sizes else 'That width is'} {reason} on {widths.chosen_on}."
    listed = _get_listed_settings(advice, curve)
    parts = [f"`{format_overrides(listed)}`"] * bool(listed)
    if tuned_count := len(curve.overrides) - len(listed):
        parts.append(f"{tuned_count} tuned ones of the model, which advice.json and results.csv list")
    if parts:
        yield f"Settings: {' and '.join(parts)}"
    if curve.is_refitted:
        yield "It was chosen after a fit on the training part, and tested after a refit that adds the validation part."
    if cell.record:
        score = estimate_user_score(cell.values[TEST], cell.read_user_ndcg())
        yield f"Its cell, for `recommend` and `export`, is {cell.id} and tests at {score}."
        yield _format_sizes(cell.record)
    if runner_up := advice.runner_up:
        other = advice.selection.alternatives[0]
        differing = {k: v for k, v in _get_listed_settings(advice, other).items() if v != curve.settings.get(k)}
        differing.pop("protocol.dtype", None)
        name = f"{other.model} {format_overrides(differing)}".strip()
        vector = _format_vector(advice, runner_up.dim or 0, other.dtype)
        yield f"Against the runner-up, {name} at {vector}: {runner_up.format_verdict()}."
    if advice.narrower:
        yield f"Against width {advice.narrower.dim:,}: {advice.narrower.format_verdict()}."
    for result, contrast in advice.external:
        comparison = f'Against the outside model "{result.name}", {_format_contrast(contrast)}.'
        yield " ".join([comparison, *result.warnings, *result.notes])


def iter_score_caveats(advice: "Advice") -> Iterator[str]:
    """Yield the reasons why the test score of `advice` may mislead."""
    curve, cell = advice.selection.curve, advice.selection.cell
    if advice.selection.widths.chosen_on == "test":
        yield "Without validation figures at every width, its score is optimistic."
    split = curve.settings.get("dataset.split")
    if split == "time" or (split == "leave_one_out" and curve.is_refitted):
        yield (
            f"dataset.split={split} overstates what the future will give, possibly twofold: "
            "training includes rows of other users that are later than a user's test pairs."
        )
    elif cell.record and cell.record.data.times_digest:
        yield "If this predefined split is by each user's latest rows and not by one date, it overstates the future."
    if (fraction := cell.values.get(UNREACHABLE, 0)) >= MIN_UNREACHABLE_FRACTION:
        yield f"No collaborative model can reach {fraction:.0%} of the test pairs: training never saw their items."
    scores = cell.read_user_ndcg()
    if scores is not None and (hit_count := np.count_nonzero(scores)) < min(MIN_HIT_USERS, len(scores)):
        yield f"Only {hit_count} of {format_count(len(scores), 'test user')} get a hit, so the intervals are rough."


def iter_baseline_caveats(advice: "Advice", popularity: Contrast | None, teacher: Contrast | None) -> Iterator[str]:
    """Yield how `advice` compares with `popularity`, with its tuned baselines and with its `teacher`."""
    if advice.warning:
        yield advice.warning
    if not advice.search or not advice.search.baselines:
        if popularity:
            comparison = "" if advice.warning else f", {_format_contrast(popularity)}"
            yield f"Its only baseline here is popularity{comparison}. `embscale choose` tunes stronger ones."
        return
    for name in advice.search.baselines:
        contrast, is_best = advice.contrasts_with_baselines[name], name == advice.best_baseline
        description = f"{name}{', the best baseline on validation' * is_best}, {_format_contrast(contrast)}."
        if contrast.is_behind:
            yield f"A simple baseline beats it: {description}"
        elif is_best and not contrast.difference.is_tie and contrast.difference.base:
            yield f"It is {contrast.format_percentage()} above {description}"
        elif is_best or not advice.best_baseline:
            yield f"Against {description}"
    if teacher:
        cost = (
            teacher.format_percentage() if teacher.is_behind else "nothing" + " measurable" * teacher.difference.is_tie
        )
        subject = "size" if advice.has_byte_sizes else "width"
        yield f"Its {subject} costs {cost} against the {teacher.name}, {_format_contrast(teacher)}."
    yield from (f"{note}." for note in advice.search.notes)


def iter_scope_caveats(advice: "Advice") -> Iterator[str]:
    """Yield the budget of `advice`, and the cells and widths that it did not compare."""
    curve, narrower = advice.selection.curve, advice.narrower
    wider = [run for run in curve.runs if run.dim > advice.dim]
    if advice.budget.is_set:
        yield _format_budget(advice)
    elif not wider:
        yield "No wider one was tried."
    statuses = Counter(run.status for other in advice.curves for run in other.runs if run.status != "done")
    for status, cell_count in statuses.items():
        wider_dims = ", ".join(f"{dim:,}" for dim in sorted({run.dim for run in wider if run.status == status}))
        wider_note = f", including its own wider ones at {wider_dims}" * bool(wider_dims)
        yield f"Not compared: {format_count(cell_count, 'cell')} {status.replace('_', ' ')}{wider_note}."
    for reason, cell_count in advice.selection.excluded_counts.items():
        yield f"Not compared: {format_count(cell_count, 'cell')} with {reason}."
    flags = {flag for run in curve.done if narrower and run.dim == narrower.dim for flag in run.flags}
    if narrower and (stop_reasons := [FLAGS[flag] for flag in ("plateau", "capped") if flag in flags]):
        yield f"Longer training may make {narrower.dim:,} enough: it has cells {' or '.join(stop_reasons)}."


def _get_listed_settings(advice: "Advice", curve: Curve) -> dict[str, str]:
    return omit_tuned_settings(curve.overrides) if advice.search else curve.overrides


def _format_contrast(contrast: Contrast) -> str:
    return f"which tests at {contrast.score}: {contrast.format_verdict()}"


def _format_vector(advice: "Advice", dim: int, dtype: str) -> str:
    size = f" in {dtype} ({format_count(count_vector_bytes(dim, dtype), 'byte')} a vector)"
    return f"width {dim:,}{size * advice.has_byte_sizes}"


def _format_budget(advice: "Advice") -> str:
    """Return a sentence with the budget of `advice`, and any smaller vector that is within 1% on validation."""
    max_dim, max_bytes = advice.budget.max_dim, advice.budget.max_bytes
    if max_bytes:
        text = f"The budget is {format_count(max_bytes, 'byte')} a vector" + (
            f" and width {max_dim:,}" if max_dim else ""
        )
    else:
        text = f"The width budget is {max_dim:,}"
    threshold, advised_bytes = SUFFICIENT_FRACTION * advice.selection.widths.level, advice.selection.vector_bytes
    for smaller in advice.best_per_vector:
        if smaller.widths.level >= threshold and smaller.vector_bytes < advised_bytes:
            vector = _format_vector(advice, smaller.cell.dim, smaller.curve.dtype)
            return f"{text}, and {vector} is within 1% of it on validation."
    return f"{text}."


def _format_sizes(record: Record) -> str:
    """Return a sentence with the sizes of the vectors and of `new_users.npz` in a model directory for `record`."""
    text, data = f"Serving it takes {format_small_size(compute_served_bytes(record))}", record.data
    if record.config.model.footprint.hidden:
        return f"{text}."
    fold_in_bytes = 4 * record.dim**2 * (record.dim <= MAX_REGRESSION_DIM)
    if record.config.model.footprint.kind == "solver":
        from embscale.inspection.resolution import build_builtin_solver  # imports Numba

        if solver := build_builtin_solver(record.config.model):
            fold_in_bytes = solver.estimate_fold_in_bytes(data.users, data.items, data.interactions)
    size = format_small_size(fold_in_bytes + data.items)  # a mask has a byte per item
    return f"{text} of vectors, and about {size} in new_users.npz, which `refit --no-new-users` omits."


def format_small_size(byte_count: float) -> str:
    """Format `byte_count` as `format_size` does, with more precision below 10 MiB."""
    if byte_count < 2**20:
        return f"{max(byte_count / 2**10, 1):,.0f} KiB"
    return f"{byte_count / 2**20:.1f} MiB" if byte_count < 10 * 2**20 else format_size(byte_count)
