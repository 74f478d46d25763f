"""What refitting gains, how well new users are served, and the speed of fitting and serving beside implicit."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import embscale
from benchmarks.baselines import Bench, load_benchmark_dataset
from benchmarks.list_metrics import K, build_id_frame, compute_list_ndcg, recommend_test_lists
from benchmarks.suites import format_seconds, get_split_overrides, print_header, print_row
from benchmarks.timing import measure_median_seconds
from embscale.data.dataset import Dataset
from embscale.production.assembly import build_cell_artifact
from embscale.production.refit import fit_artifact, refit_cell
from embscale.runtime.csr import Pairs
from embscale.serving.artifact import ModelArtifact
from embscale.serving.model import SavedModel
from embscale.solvers.base import Problem
from embscale.solvers.families import SOLVERS
from embscale.solvers.ials import IALS
from embscale.solvers.matrices import build_matrix
from embscale.study.record import Record
from embscale.study.store import Study

NEW_USERS = 900
"""Tenths are held out in turn until at least so many users have been."""
MODELS = "svd,ials,distilled,bpr,lightgcn"
CATALOGUES = {"small": (6_000, 3_700, 160), "medium": (30_000, 41_000, 30), "large": (20_000, 500_000, 10)}
"""Users, items, and the items of each user."""
UNTUNED = (("lastfm-hetrec", 200), ("pinterest-adj", 48), ("gowalla-10core", 100))
"""Datasets and widths that the solvers were not tuned to."""


def benchmark_production(bench: Bench) -> None:
    """Measure test NDCG@20 at width 64 before and after a refit, and for users as trained and as new."""
    print_header("Data", "Model", "As tested", "Refitted", "Gain", "Trained users", "As new users", "Kept")
    datasets = {
        "ml-100k, by time": ("dataset=ml-100k", "dataset.split=time"),
        "lastfm-hetrec": ("dataset=lastfm-hetrec",),
        "amazon-baby-5core": get_split_overrides("amazon-baby-5core"),
    }
    for name, dataset in datasets.items():
        with tempfile.TemporaryDirectory() as path, mock.patch("sys.stdout"), mock.patch("sys.stderr"):
            embscale.sweep(None, *dataset, f"model={MODELS}", "protocol=scaled", "logger=none", f"study={path}")
            study = Study.open(path)
            results = [
                (record.model, *measure_refit_gain(study, record), *measure_new_users(study, record))
                for record in study.read_records()
            ]
        for model, tested, refitted, trained, folded in results:
            print_row(
                name,
                model,
                f"{tested:.4f}",
                f"{refitted:.4f}",
                f"{refitted / tested - 1:+.1%}",
                f"{trained:.4f}",
                f"{folded:.4f}",
                f"{folded / trained:.1%}",
            )


def measure_refit_gain(study: Study, record: Record) -> tuple[float, float]:
    """Return the test NDCG@20 of `record`, and of its settings refitted on all but the test part."""
    data = study.load_dataset(record.data.fingerprint)
    users = np.flatnonzero(data.test.counts)
    tested, refitted = build_cell_artifact(study, record), refit_cell(study, record, without_test=True)
    return _score_artifact(tested, data, users), _score_artifact(refitted, data, users)


def measure_new_users(study: Study, record: Record) -> tuple[float, float]:
    """Return the test NDCG@20 of `record` for trained users, and for tenths of them held out and folded in."""
    data = study.load_dataset(record.data.fingerprint)
    tested = np.flatnonzero(data.test.counts)
    tenths = [tested[start::10] for start in range(min(-(-10 * NEW_USERS // len(tested)), 10))]
    trained, folded = np.mean([_score_held_out_users(study, record, data, users) for users in tenths], axis=0)
    return trained, folded


def _score_artifact(artifact: ModelArtifact, data: Dataset, users: np.ndarray) -> float:
    return compute_list_ndcg(recommend_test_lists(artifact, data, users), data, users)


def _score_held_out_users(study: Study, record: Record, data: Dataset, users: np.ndarray) -> tuple[float, float]:
    rows = (rows := data.get_rows("train")).filter_rows(~np.isin(rows.users, users))
    others = replace(data, train=rows.to_pairs(), events=None if data.events is None else rows, noisy=None)
    model = SavedModel(fit_artifact(record, others, "the other users"))
    history = data.get_rows("train").select_users(users)  # oldest first, where there are times
    folded = model.rank_for_histories(
        build_id_frame(data, Pairs(history.offsets, history.items), users), 2000
    ).to_table()
    trained = _score_artifact(build_cell_artifact(study, record), data, users)
    return trained, compute_list_ndcg(folded.to_pandas(), data, users)


def benchmark_solvers(bench: Bench) -> None:
    """Time each solver's fit, implicit's iALS and the command that refits ours, in CPU-seconds on one thread."""
    print_header("Data", "Width", *(f"`{name}`" for name in SOLVERS), "implicit's iALS", "`refit` of `ials`", text=1)
    for name, dim in UNTUNED:
        dataset = (f"dataset={name}",) if name == "lastfm-hetrec" else get_split_overrides(name)
        train = build_matrix((data := load_benchmark_dataset(dataset)).train, data.n_items)
        with threadpool_limits(1), tempfile.TemporaryDirectory() as path:
            for solver_class in SOLVERS.values():  # load the kernels
                solver_class(dim=2).fit(Problem(train[:50]))
            fits = [_measure_cpu_seconds(partial(solver(dim=dim).fit, Problem(train))) for solver in SOLVERS.values()]
            sparse.save_npz(Path(path, "history.npz"), train)
            implicit_seconds = bench.time_implicit(Path(path), "fit", dim, IALS.epochs)
            study, model = f"{path}/study", f"{path}/model"
            with mock.patch("sys.stdout"), mock.patch("sys.stderr"):
                embscale.sweep(None, *dataset, "model=ials", f"model.dim={dim}", "logger=none", study=study)
            command = [sys.executable, "-m", "embscale", "refit", study, "--out", model, "trainer.threads=1"]
            env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            refit_seconds = _measure_cpu_seconds(
                partial(subprocess.run, command, env=env, check=True, capture_output=True)
            )
        print_row(name, dim, *map(format_seconds, (*fits, implicit_seconds, refit_seconds)))


def _measure_cpu_seconds(work: Callable[[], object]) -> float:
    def read_cpu_seconds() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = read_cpu_seconds()
    work()
    return read_cpu_seconds() - start


def benchmark_serving(bench: Bench) -> None:
    """Time one user's list from the command line, and all users' beside implicit's batch `recommend`, at width 128."""
    columns = "One user, s", "`--all`, s", "`recommend()`, s", "The same in int8, s", "implicit, s", "Ratio"
    print_header("Users x items", *columns, text=1)
    for user_count, item_count, history_length in CATALOGUES.values():
        random = np.random.default_rng(0)
        users, items = (random.standard_normal((n, 128), np.float32) for n in (user_count, item_count))
        history_users = np.repeat(np.arange(user_count), history_length)
        history = Pairs.from_ids(history_users, random.integers(item_count, size=len(history_users)), user_count)
        user_ids, item_ids = [f"user{n}" for n in range(user_count)], [f"item{n}" for n in range(item_count)]
        cell = {"config": {"model": {"name": "random", "dim": 128}}}
        artifact = ModelArtifact(cell, "nothing", user_ids, item_ids, users, items, np.ones(item_count), history)
        with tempfile.TemporaryDirectory() as path:
            SavedModel(artifact).save(model := Path(path, "model"))
            one_user, all_users = (
                _time_recommend_command(model, *flags)
                for flags in (["--user", "user7"], ["--all", "--out", f"{path}/top.parquet"])
            )
            embscale_seconds = measure_median_seconds(2, embscale.load(model).recommend)
            SavedModel(artifact).save(quantized := Path(path, "int8"), dtype="int8")
            int8_seconds = measure_median_seconds(2, embscale.load(quantized).recommend)
            sparse.save_npz(model / "history.npz", build_matrix(history, item_count))
            implicit_seconds = bench.time_implicit(model, "recommend", K, bench.threads)
        print_row(
            f"{user_count:,} x {item_count:,}",
            *map(format_seconds, (one_user, all_users, embscale_seconds, int8_seconds, implicit_seconds)),
            f"{implicit_seconds / embscale_seconds:.1f}x",
        )


def _time_recommend_command(model: Path, *flags: str) -> float:
    command = [sys.executable, "-m", "embscale", "recommend", str(model), *flags]
    return measure_median_seconds(2, lambda: subprocess.run(command, check=True, capture_output=True))
