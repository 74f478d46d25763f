"""Generated inputs as large as the paper's: interaction files, a log with structure, and a study."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.runtime.files import get_cache_directory, open_atomically
from embscale.study.cell import Cell
from embscale.study.record import VALID, DatasetSummary
from embscale.study.store import Study

COUNTS = {"beauty": (1_210_271, 249_274, 2_023_070), "books": (8_026_324, 2_330_066, 22_507_155)}
_METRICS = ("ndcg", "recall", "precision", "hit", "mrr", "map")


def generate_interaction_file(name: str) -> Path:
    """Return the path of a generated file with the counts `name`, in the layout of Amazon's ratings files.

    Every user and item has one row, and the other rows follow a power law on both sides.
    """
    path = get_cache_directory() / "benchmarks" / f"{name}-sized.csv"
    if not path.exists():
        users, items, rows = COUNTS[name]
        random = np.random.default_rng(0)
        table = {
            "user": _generate_ids(random, users, 14).take(
                _draw_power_law(random, users, rows, exponent=0.75, head=users / 20_000)
            ),
            "item": _generate_ids(random, items, 10).take(
                _draw_power_law(random, items, rows, exponent=0.9, head=items / 4_000)
            ),
            "rating": random.integers(1, 6, rows),
            "time": random.integers(900_000_000, 1_400_000_000, rows),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(path) as file:
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(table), file, options)
    return path


def _generate_ids(random: np.random.Generator, n: int, length: int) -> pa.Array:
    letters = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", np.uint8)[random.integers(36, size=(n, length))]
    letters[:, 0] = ord("A")
    return pa.array(letters.view(f"S{length}").ravel()).cast(pa.string())


def _draw_power_law(random: np.random.Generator, n: int, rows: int, exponent: float, head: float) -> np.ndarray:
    weights = (np.arange(n) + head) ** -exponent
    return random.permutation(np.repeat(np.arange(n), 1 + random.multinomial(rows - n, weights / weights.sum())))


def generate_log(event_count: int) -> pd.DataFrame:
    """Return a year's log of `event_count` rows, with a user per 20 rows and an item per 200.

    Topics lie on a ring. Each user has a log-normal activity, an active interval and three preferred topics, and
    selects a topic near one of those or, a tenth of the time, any topic. An item of that topic is drawn by its current
    weight, which is 0 before its launch and then decays from a log-normal popularity to a twentieth of that.
    """
    random = np.random.default_rng(0)
    user_count, item_count = event_count // 20, event_count // 200
    topic_count = max(round(item_count**0.5 / 2), 1)
    activity = random.lognormal(0, 1.2, user_count)
    users = np.repeat(np.arange(user_count, dtype=np.int32), random.multinomial(event_count, activity / activity.sum()))
    starts, ends = np.sort(random.uniform(-0.5, 1.5, (2, user_count)), axis=0)
    starts, ends = starts.clip(0, 0.9), ends.clip(0.1, 1)
    times = random.uniform(starts[users], ends[users])
    order = np.argsort(times)
    users, times = users[order], times[order]

    preferences = random.integers(topic_count, size=(user_count, 3))
    topics = preferences[users, random.choice(3, event_count, p=[0.6, 0.3, 0.1])]
    spreads = np.where(random.random(event_count) < 0.1, topic_count, 1)
    topics = (topics + np.rint(random.laplace(0, spreads)).astype(np.int64)) % topic_count

    bounds = np.linspace(0, item_count, topic_count + 1).astype(np.int64)  # topic t has items bounds[t]:bounds[t + 1]
    popularity, lifetimes = random.lognormal(0, 1.5, item_count), random.lognormal(np.log(0.1), 0.8, item_count)
    launches = random.uniform(-1, 1, item_count)
    launches[bounds[:-1]] = -1  # so that no topic is empty
    items, day_offsets = np.empty(event_count, np.int32), np.searchsorted(times, np.linspace(0, 1, 366))
    for day, (start, end) in enumerate(itertools.pairwise(day_offsets)):
        ages = day / 365 - launches
        weights = (ages >= 0) * popularity * (0.05 + 0.95 * np.exp(-ages.clip(0) / lifetimes))
        cumulative = np.append(0, weights.cumsum())
        draws = random.uniform(cumulative[bounds[topics[start:end]]], cumulative[bounds[topics[start:end] + 1]])
        items[start:end] = np.searchsorted(cumulative, draws, side="right") - 1
    seconds = 1_700_000_000 + (times * 365 * 86_400).astype(np.int64)
    return pd.DataFrame({"user": users, "item": random.permutation(item_count)[items], "time": seconds})


def generate_study(directory: Path) -> None:
    """Create a study of synthetic records in `directory`, as many as the paper's grid has with five seeds."""
    study, random = Study.create(directory), np.random.default_rng(0)
    keys = [f"{part}_{name}@{k}" for part in ("valid", "test") for name in _METRICS for k in (5, 10, 20)]
    jobs = compose_jobs(
        ["model=bpr,neumf,lightgcn,sgl", "model.dim=2,4,...,65536", "seed=1,2,...,5", f"study={directory}"]
    )
    data = load_dataset(jobs[0].config.dataset)
    for number, job in itertools.product(range(10), jobs):
        names = {"name": f"set-{number}", "source": str(number), "fingerprint": str(number)}
        cell = Cell.from_config(job.config, DatasetSummary.from_dataset(data).model_copy(update=names))
        level = 0.3 - 0.002 * (np.log2(job.config.model.dim) - 7 - number) ** 2 / 2 + random.normal(0, 0.003)
        history = dict.fromkeys(
            ("loss", "seconds", VALID, "valid_recall@20"), (level * np.sqrt(np.linspace(0.1, 1, 100))).tolist()
        )
        results = {"metrics": dict.fromkeys(keys, level), "history": history, "best_epoch": 90, "epochs": 100}
        costs = {"seconds": job.config.model.dim / 10 + 1, "peak_bytes": 2**29 + job.config.model.dim * 40_000}
        study.get_cell_directory(cell.id).path.mkdir()
        cell.record_status("done", stop_reason="patience", **results, **costs)
