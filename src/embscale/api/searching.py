"""The search of `embscale choose`: running or resuming it, testing its baselines, and storing its state."""

import dataclasses
import time
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path

from embscale.config.schema import Config
from embscale.data.dataset import Dataset
from embscale.data.merging import merge_parts
from embscale.runtime.terminal import format_count, format_duration, format_size, out
from embscale.search.outcome import SearchOutcome, TunedBaseline
from embscale.search.search import Search
from embscale.search.trial import Trial
from embscale.search.widths import list_widths
from embscale.solvers.base import Problem
from embscale.solvers.matrices import build_matrix
from embscale.study.record import TEST
from embscale.study.searched import BaselineResult, Budget, SearchState
from embscale.study.store import Study

MIN_FORECAST_SECONDS = 30
"""The estimated duration from which a forecast is printed."""
MIN_REPEAT_FRACTION = 0.2
"""The fraction of repeated rows from which the advice names `dataset.repeats`."""
_SAVE_INTERVAL_SECONDS = 1  # an fsync can take longer than a small trial


def run_search(
    study: Study, config: Config, data: Dataset, problem: Problem, budget: Budget, memory: float, deadline: float | None
) -> SearchState:
    """Run or resume the search on `data`, store its state in `study`, and return that state.

    Args:
        config: The source of `protocol.refit` and `protocol.top_k`.
        problem: The training part of `data`.
        budget: The limits on a vector.
        memory: The limit on a trial's estimated peak, in bytes.
        deadline: The `time.monotonic` value by which the search and its cells must end, or None.
    """
    path, protocol = study.get_search_path(data.stats.source), config.protocol
    earlier = state = SearchState.read(path)
    new = SearchState(fingerprint=data.stats.fingerprint, seed=problem.seed, times_digest=data.stats.times_digest)
    if not state or (state.fingerprint, state.seed, state.times_digest) != (
        new.fingerprint,
        new.seed,
        new.times_digest,
    ):
        state = new
    has_intervals = state.read_user_ndcg(path).keys() == state.results.keys()
    if not (has_intervals and state.is_final(budget, protocol.refit, memory, protocol.top_k)):
        max_dims = budget.list_max_dims()
        max_dim = max_dims[-1]
        search = Search(
            problem,
            build_matrix(data.valid, data.n_items),
            max_dim=max_dim,
            memory=memory,
            deadline=deadline,
            completed=[Trial(**trial) for trial in state.trials],
            has_refit=protocol.refit,
            cell_counts={dim: len(budget.list_dtypes(dim)) for dim in (*list_widths(max_dim), *max_dims)},
        )
        _record_trials(search, state, path, max_dim, deadline)
        outcome = search.outcome
        models, untested = _select_tested_models(outcome, deadline)
        with out.status("Testing the baselines"):
            has_students = any(cell.family == "distilled" for cell in outcome.cells)
            results = _evaluate_baselines(models, has_students, config, data, problem, path)
        for record in earlier.find_cell_records(study.read_records()) if earlier else ():
            if record and record.status != "done":  # the new outcome supersedes it, or requests it again
                study.get_cell_directory(record.id).remove_if_unfinished()
        state.teacher, state.baselines = results.pop("teacher", None), results
        state.max_dim, state.max_bytes, state.dtypes = budget.max_dim, budget.max_bytes, budget.dtypes
        state.cells, state.has_refit = list(map(dataclasses.asdict, outcome.cells)), protocol.refit
        state.notes = [*outcome.notes, *filter(None, [_describe_repeats(data)])]
        state.notes += [f"The time limit left {', '.join(untested)} untested"] * bool(untested)
        state.has_time_limit, state.required_memory = deadline is not None, outcome.required_memory
    state.is_in_progress = False
    state.write(path)
    return state


def _describe_repeats(data: Dataset) -> str | None:
    """Return a sentence, without the final period, if much of `data` is repeats that are neither targets nor listed."""
    fraction = data.stats.repeat_fraction or 0
    if data.stats.repeats or fraction < MIN_REPEAT_FRACTION:
        return None
    return (
        f"{fraction:.0%} of the log's rows repeat an item that the user already has, and these are neither scored nor "
        "listed. If repeats count, pass `dataset.repeats=true`"
    )


def _record_trials(search: Search, state: SearchState, path: Path, max_dim: int, deadline: float | None) -> None:
    """Run `search`, appending its trials to `state`, which is saved to `path`. Print each notable improvement."""
    resumed = f", after {format_count(len(state.trials), 'earlier trial')}" if state.trials else ""
    out.print(f"Searching up to width {max_dim:,}, by validation NDCG@20{resumed}")
    _print_forecast(*search.estimate_resources(), deadline)
    state.is_in_progress = True
    state.write(path)
    start = saved_at = time.monotonic()
    best_scores: dict[str, float] = {}
    with out.status("Searching") as status, ExitStack() as stack:
        stack.callback(state.write, path)
        for trial in search:
            state.trials.append(dataclasses.asdict(trial))
            if time.monotonic() > saved_at + _SAVE_INTERVAL_SECONDS:
                state.write(path)
                saved_at = time.monotonic()
            name = f"{trial.family} at width {trial.dim:,}" if trial.dim else trial.family
            name = f"{name} teacher" if name in ("blend", "learned") else name
            scope = "within the budget" if trial.dim and trial.dim <= max_dim else "with no limit"
            status.update(f"Trial {len(state.trials)}: {name}, {trial.score:.4f}")
            if trial.score > 1.01 * best_scores.get(scope, -1):
                best_scores[scope], elapsed = trial.score, format_duration(time.monotonic() - start)
                out.print(f"{elapsed:>8}  {trial.score:.4f}  {name}, the best so far {scope}")


def _print_forecast(seconds: float, peak_bytes: int, deadline: float | None) -> None:
    if seconds < MIN_FORECAST_SECONDS:
        return
    text = f"Forecast: about {format_duration(seconds)} and {format_size(peak_bytes)} of memory"
    if deadline is None:
        out.print(f"{text}. --minutes limits the time")
    else:
        out.print(text + ". The search will be shortened to fit --minutes" * (time.monotonic() + seconds > deadline))


def _select_tested_models(outcome: SearchOutcome, deadline: float | None) -> tuple[dict[str, TunedBaseline], list[str]]:
    """Return by name the baselines and the `teacher` of `outcome` that can be tested by `deadline`, and the others.

    Popularity and the best baseline are always tested. So is the teacher of the best cell, which needs its fit anyway.
    """
    models, best_cell = outcome.baselines | {"teacher": outcome.teacher}, max(outcome.cells, key=attrgetter("score"))
    required = {"popularity", max(outcome.baselines, key=lambda name: models[name].trial.score)}
    required |= {"teacher"} if best_cell.family == "distilled" else set()
    end, untested = time.monotonic() + best_cell.seconds, []
    for name in sorted(models, key=lambda name: (name not in required, models[name].seconds)):
        end += models[name].seconds
        if deadline is not None and end > deadline and name not in required:
            untested.append(name)
    return {name: model for name, model in models.items() if name not in untested}, untested


def _evaluate_baselines(
    models: dict[str, TunedBaseline], has_students: bool, config: Config, data: Dataset, problem: Problem, path: Path
) -> dict[str, BaselineResult]:
    """Return the results of `models` by name, tested as the cells of `config` will be.

    Their scores per user are stored beside the state's `path`. `problem` is the training part of `data`. If the
    teacher `has_students`, its refit computes their lists.
    """
    test_data, test_problem, top_k = data, problem, config.protocol.top_k
    if config.protocol.refit:
        test_data = merge_parts(data, False)
        test_problem = Problem.from_dataset(test_data, problem.seed, problem.threads, problem.cache_directory)
    results, user_ndcg, teacher = {}, {}, models.get("teacher")
    for baseline in {baseline.trial.key: baseline for baseline in models.values()}.values():  # EASE can be both
        metrics, key = baseline.evaluate_part(problem, data, "valid", top_k)[0], baseline.trial.key
        is_shared = baseline is teacher and has_students and config.protocol.refit
        tested = baseline.cache_student_lists(test_problem) if is_shared else baseline
        test_metrics, user_ndcg[key] = tested.evaluate_part(test_problem, test_data, "test", top_k)
        results[key] = BaselineResult(
            settings=baseline.trial.settings, test=test_metrics[TEST], metrics=metrics | test_metrics
        )
    SearchState.write_user_ndcg(path, {name: user_ndcg[baseline.trial.key] for name, baseline in models.items()})
    return {name: results[baseline.trial.key] for name, baseline in models.items()}
