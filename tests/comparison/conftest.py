import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.generated import generate_log
from embscale.api.evaluation import split
from tests.support import train_in_process


@dataclass(frozen=True)
class SplitStudy:
    """A study with one SVD cell, and the rows of its split."""

    path: Path
    parts: dict[str, pd.DataFrame]


@pytest.fixture(scope="session")
def log():
    """A log with 1,200 users' tastes and 360 items, whose ids have leading zeros."""
    rows = generate_log(24_000)
    items = 3 * rows["item"] + rows["user"] * rows["item"] % 3
    return rows.assign(user=rows["user"].map("u{}".format), item=items.map("{:04}".format))


@pytest.fixture(scope="session")
def create_study(tmp_path_factory):
    def train_study(rows, *overrides):
        rows.to_csv(path := (directory := tmp_path_factory.mktemp("split")) / "log.csv", index=False)
        settings = "dataset=file", f"dataset.path={path}", "model=svd", "model.dim=8", "model.rank=8", "logger=none"
        (record,) = train_in_process(directory / "study", *settings, *overrides)
        assert record.status == "done", record.message
        return SplitStudy(directory / "study", split(directory / "study"))

    return train_study


@pytest.fixture(scope="session")
def dated_study(log, create_study):
    return create_study(log, "dataset.split=cutoff", "protocol.refit=true")


@pytest.fixture(scope="session")
def random_study(log, create_study):
    return create_study(log)


@pytest.fixture(scope="session")
def events_study(log, create_study):
    """With repeats, event types and dates as text."""
    events = pd.Series(["buy", "view", "buy", "cart, later", "buy", "view", "a", "buy", "cart, later", "b"])
    rows = log.assign(time=pd.to_datetime(log["time"], unit="s"), action=events[log.index % 10].to_numpy())
    return create_study(rows, "dataset.split=cutoff", "dataset.repeats=true", "dataset.target='action=buy'")


@pytest.fixture
def study_copy(dated_study, tmp_path):
    return shutil.copytree(dated_study.path, tmp_path / "study")
