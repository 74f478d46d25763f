"""`embscale choose`, `refit` and `recommend` on logs with times, scored on what happens next."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.choosing import print_verdict
from benchmarks.commands import EMBSCALE, CommandResult, run_command
from benchmarks.future import HIDDEN_FRACTION, Future, Lists, group_lists, list_previous_purchases, list_trending_items
from benchmarks.generated import generate_log
from benchmarks.suites import format_seconds, print_header, print_row
from embscale.analysis.variance_model import compute_mean_and_margin
from embscale.data.download import get_data_directory
from embscale.runtime.files import write_text
from embscale.runtime.terminal import format_size

WIDTH = 64
SCALE_EVENTS, SCALE_MINUTES, SCALE_GIB = 20_000_000, 20, 16
_COLUMNS = ("user", "item", "time")


@dataclass(frozen=True)
class LogSpec:
    """A file under `EMBSCALE_DATA`, and the task on it."""

    path: str
    columns: tuple[str, ...]
    """The names of all its columns. Those other than `user`, `item` and `time` are dropped, unless `extra_column`."""
    read_options: dict[str, Any] = field(default_factory=lambda: {"header": 0})
    extra_column: str | None = None
    target_query: str | None = None
    overrides: tuple[str, ...] = ()

    def read_future(self) -> Future:
        """Return the log, without the rows that have no user, split at its last tenth."""
        path, dtypes = get_data_directory() / self.path, {"user": str, "item": str}
        log = pd.read_csv(path, names=self.columns, dtype=dtypes, **self.read_options).dropna(subset="user")
        if not pd.api.types.is_numeric_dtype(log["time"]):
            log["time"] = pd.to_datetime(log["time"], format="ISO8601", utc=True).dt.as_unit("s").astype("int64")
        log["is_target"] = log.eval(self.target_query) if self.target_query else True
        return Future.from_log(log, repeats="dataset.repeats=true" in self.overrides)


_RETAIL = LogSpec("online-retail/transactions.csv.xz", ("invoice", "item", "Quantity", "time", "user"))
_DESKDROP = LogSpec("deskdrop/interactions.csv.xz", ("time", "event", "item", "user"))
_RATINGS = ("user", "item", "rating", "time")
LOGS = {
    "online-retail": _RETAIL,
    "movietweetings-100k": LogSpec("movietweetings-100k/ratings.dat.xz", _RATINGS, {"sep": "::", "engine": "python"}),
    "ml-100k": LogSpec("ml-100k/u.data", _RATINGS, {"sep": "\t"}),
    "modcloth-marketbias": LogSpec("modcloth-marketbias/ratings.csv", _RATINGS),
    "deskdrop": _DESKDROP,
    "online-retail-repeats": replace(
        _RETAIL,
        extra_column="Quantity",
        target_query="Quantity > 0",
        overrides=("dataset.repeats=true", "dataset.where='Quantity>0'"),
    ),
    "deskdrop-events": replace(
        _DESKDROP, extra_column="event", target_query="event == 'LIKE'", overrides=("dataset.target='event=LIKE'",)
    ),
}


@dataclass(frozen=True)
class Deployment:
    """What one installation of embscale advises and then serves."""

    advertised: float
    """The advised cell's test NDCG@20."""
    lists: Lists
    choose: CommandResult
    refit: CommandResult


def deploy_model(
    embscale: Sequence[object], log_path: Path, directory: Path, arguments: Sequence[str], users: Sequence[Any] = ()
) -> Deployment:
    """Run `choose`, `refit` and `recommend` of the command `embscale` on `log_path`, with outputs in `directory`.

    `arguments` are passed to `choose`. The lists are those of `users`, or else of all users.
    """
    study, model, lists_path = directory / "study", directory / "model", directory / "lists.csv"
    choose = run_command(*embscale, "choose", log_path, f"--max-dim={WIDTH}", *arguments, f"study={study}")
    refit = run_command(*embscale, "refit", study, "--out", model)
    (users_path := directory / "users.txt").write_text("".join(f"{user}\n" for user in users))
    run_command(*embscale, "recommend", model, f"--users={users_path}" if users else "--all", "--out", lists_path)
    (directory / "output.txt").write_text(choose.output + refit.output)
    rows = pd.read_csv(lists_path, dtype={"user": str, "item": str}).sort_values("rank", kind="stable")
    advertised = json.loads((study / "advice.json").read_text())[0]["test_ndcg@20"]
    return Deployment(advertised, group_lists(rows), choose, refit)


def deploy_baseline(embscale: Path, future: Future, threads: int, cache_directory: Path) -> Deployment:
    """Return the deployment by the executable `embscale` for `future`, which is cached in `cache_directory`.

    It reads only users, items and times, with default settings, as an older release may have no others.
    """
    with tempfile.TemporaryDirectory() as directory:
        log_path = write_log(future.visible, Path(directory, "log.csv"))
        identity = f"{embscale} {embscale.stat().st_mtime_ns} {threads} {WIDTH}".encode()
        path = cache_directory / f"{hashlib.sha256(identity + log_path.read_bytes()).hexdigest()[:16]}.json"
        if not path.exists():
            deployment = deploy_model([embscale], log_path, Path(directory), [f"trainer.threads={threads}"])
            cache_directory.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(asdict(deployment)))
    stored = json.loads(path.read_text())
    return Deployment(**stored | {name: CommandResult(**stored[name]) for name in ("choose", "refit")})


def write_log(log: pd.DataFrame, path: Path, extra_column: str | None = None) -> Path:
    """Write the users, items, times and `extra_column` of `log` as CSV to `path`, and return `path`."""
    columns = [*_COLUMNS, extra_column] if extra_column else list(_COLUMNS)
    table = pa.Table.from_pandas(log[columns], preserve_index=False)
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none"))
    return path


def benchmark_logs(
    names: Sequence[str], threads: int, baseline: Path | None, cache_directory: Path, output_directory: Path | None
) -> None:
    """Choose and refit at width 64 without the last tenth of each log, and score the lists on that tenth."""
    columns = "Log", "Plain list", "Users", "Advertised", "Future", "Plain list's", "Gain", "Choosing, s (CPU)"
    baseline_columns = "Baseline: advertised", "Future", "Gain over it", "Choosing, s (CPU)"
    print_header(*columns, *(baseline_columns if baseline else ()))
    honesty, score_ratios, time_ratios = [], [], []
    for name in names:
        future = (spec := LOGS[name]).read_future()
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=output_directory, delete=not output_directory) as path:
            log_path = write_log(future.visible, Path(path, f"{name}.csv"), spec.extra_column)
            deployment = deploy_model(EMBSCALE, log_path, Path(path), [*spec.overrides, f"trainer.threads={threads}"])
        scores = future.score_lists(deployment.lists)
        plain = future.score_baseline(list_previous_purchases if future.repeats else list_trending_items)
        row = [name, "buy again" if future.repeats else "trending", f"{len(scores):,}", f"{deployment.advertised:.4f}"]
        row += [format_mean(scores), f"{plain.mean():.4f}", format_gain(scores, plain), _format_time(deployment.choose)]
        honesty.append(abs(deployment.advertised - scores.mean()) <= scores.mean() / 4)
        if baseline:
            other = deploy_baseline(baseline, future, threads, cache_directory)
            other_scores = future.score_lists(other.lists)
            row += [f"{other.advertised:.4f}", format_mean(other_scores), format_gain(scores, other_scores)]
            row.append(_format_time(other.choose))
            if not spec.overrides:
                score_ratios.append(scores.mean() / other_scores.mean())
                time_ratios.append(deployment.choose.wall / other.choose.wall)
        print_row(*row)
    print_header("Target", "Measured", "Bound", "Met", text=1)
    print_verdict("Fraction of logs advertised within a quarter of the future", float(np.mean(honesty)), least=0.5)
    if score_ratios:
        print_verdict("Future / baseline's, geometric mean of the plain logs", geometric_mean(score_ratios), least=1.25)
        print_verdict("Time / baseline's, geometric mean of the plain logs", geometric_mean(time_ratios), most=1)


def benchmark_logs_scale(event_count: int, threads: int, output_directory: Path | None) -> None:
    """Choose in 20 minutes and refit on a generated log of 20 million events, and refit on one of a tenth the size."""
    future = Future.from_log(generate_log(round(event_count / (1 - HIDDEN_FRACTION))).assign(is_target=True))
    trending = future.score_baseline(list_trending_items)
    with tempfile.TemporaryDirectory(prefix="scale-", dir=output_directory, delete=not output_directory) as path:
        large_path = write_log(future.visible, Path(path, "large.csv"))
        small_path = write_log(generate_log(event_count // 10), Path(path, "small.csv"))
        future = replace(future, visible=future.visible[:0].copy())  # frees the memory for the commands
        arguments = [f"--minutes={SCALE_MINUTES}", f"trainer.threads={threads}"]
        large = deploy_model(EMBSCALE, large_path, Path(path), arguments, list(future.targets))
        small_arguments = "--out", Path(path, "small-model"), "--allow-smaller", f"dataset.path={small_path}"
        small_refit = run_command(*EMBSCALE, "refit", Path(path, "study"), *small_arguments)
    print_header("Command", "Events", "Seconds (CPU)", "Peak", text=1)
    for name, count, result in (
        ("choose", event_count, large.choose),
        ("refit", event_count, large.refit),
        ("refit", event_count // 10, small_refit),
    ):
        print_row(f"`{name}`", f"{count:,}", _format_time(result), format_size(result.peak_bytes))
    scores = future.score_lists({int(str(user)): [int(str(item)) for item in row] for user, row in large.lists.items()})
    print_header("Users", "Advertised", "Future", "Trending", "Gain", text=0)
    means = f"{large.advertised:.4f}", format_mean(scores), f"{trending.mean():.4f}"
    print_row(f"{len(scores):,}", *means, format_gain(scores, trending))
    print_header("Target", "Measured", "Bound", "Met", text=1)
    print_verdict("Future / trending", scores.mean() / trending.mean(), least=1)
    print_verdict("Fraction of the time limit taken", large.choose.wall / 60 / SCALE_MINUTES, most=1)
    print_verdict("Peak, GiB", max(large.choose.peak_bytes, large.refit.peak_bytes) / 2**30, most=SCALE_GIB)
    print_verdict("Refit's time for ten times the events", large.refit.wall / small_refit.wall, most=10)
    print_verdict("Refit's memory for ten times the events", large.refit.peak_bytes / small_refit.peak_bytes, most=10)


def format_mean(scores: np.ndarray) -> str:
    """Return the mean of the users' `scores` with its 95% interval."""
    (mean,), (margin,) = compute_mean_and_margin(scores[None])
    return f"{mean:.4f} ± {margin:.4f}"


def format_gain(scores: np.ndarray, reference: np.ndarray) -> str:
    """Return the relative gain of the users' `scores` over `reference`, with its paired 95% interval."""
    (mean,), (margin,) = compute_mean_and_margin((scores - reference)[None])
    return f"{mean / reference.mean():+.1%} ± {margin / reference.mean():.1%}"


def _format_time(result: CommandResult) -> str:
    return f"{format_seconds(result.wall)} ({format_seconds(result.cpu)})"
