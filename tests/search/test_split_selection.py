import numpy as np
import pandas as pd
import pytest

from embscale.config.dataset import DatasetConfig
from embscale.config.jobs import compose_jobs
from embscale.runtime.errors import UserError
from embscale.search import split
from embscale.study.identity import compute_curve_id
from embscale.study.record import DatasetSummary

CLICKS = pd.DataFrame([(user, (7 * user + index) % 50) for user in range(60) for index in range(12)])
CLICKS.columns = ["user", "item"]
ORDERED = 1_700_000_000 + 3600 * np.arange(len(CLICKS))  # each user is active for half a day only
SHUFFLED = np.random.default_rng(0).permutation(ORDERED)
DATES = pd.to_datetime(SHUFFLED, unit="s")


def select_split(path, is_explicit=False):
    return split.select_split(DatasetConfig(path=str(path)), is_explicit)


@pytest.mark.parametrize(
    ("columns", "expected", "reason"),
    [
        ({}, "random", "no time column"),
        ({"timestamp": SHUFFLED}, "cutoff", "column timestamp"),
        ({"date": DATES.strftime("%Y-%m-%d"), "time": DATES.strftime("%H:%M:%S")}, "cutoff", "column date"),
        ({"timestamp": ORDERED}, "time", "one date for all users would leave"),
    ],
)
def test_the_split_follows_the_time_column_and_is_explained(columns, expected, reason, tmp_path):
    CLICKS.assign(**columns).to_csv(tmp_path / "log.csv", index=False)
    actual, _, explanation = select_split(tmp_path / "log.csv")
    assert actual == expected
    assert explanation.startswith(f"dataset.split={expected}:")
    assert reason in explanation


def test_an_unusable_time_column_is_an_error_unless_the_split_is_explicit_or_predefined(tmp_path):
    days = np.random.default_rng(0).integers(1, 13, (len(CLICKS), 2))
    log = CLICKS.assign(date=[f"{first:02}/{second:02}/2024" for first, second in days])  # day or month first
    log.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match=r"dataset\.time_format.*dataset\.split=random"):
        select_split(tmp_path / "log.csv")
    assert select_split(tmp_path / "log.csv", is_explicit=True)[0] == "random"
    (directory := tmp_path / "split").mkdir()
    log[::2].to_csv(directory / "train.csv", index=False)
    log[1::2].to_csv(directory / "test.csv", index=False)
    assert "predefined split" in select_split(directory)[2]


@pytest.mark.parametrize("columns", [{}, {"timestamp": SHUFFLED}])
def test_typical_data_is_split_once(columns, monkeypatch, tmp_path):
    CLICKS.assign(**columns).to_csv(tmp_path / "log.csv", index=False)
    load_dataset, loaded = split.load_dataset, []
    monkeypatch.setattr(split, "MIN_CUTOFF_USERS", 10)
    monkeypatch.setattr(split, "load_dataset", lambda config: loaded.append(load_dataset(config)) or loaded[-1])
    select_split(tmp_path / "log.csv")
    assert len(loaded) == 1


def test_a_split_seed_does_not_turn_the_cutoff_into_a_split_per_user(tmp_path):
    CLICKS.assign(timestamp=SHUFFLED).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match="split_seed=1 cannot apply"):
        split.select_split(DatasetConfig(path=str(tmp_path / "log.csv"), split_seed=1), False)


def test_the_times_of_a_predefined_split_identify_only_the_cells_that_use_them(tmp_path):
    curve_ids = []
    for power in (1, 2):
        (directory := tmp_path / str(power)).mkdir()
        position = np.arange(len(CLICKS)) % 12
        log = CLICKS.assign(timestamp=1_700_000_000 + 3600 * position**power)
        for part, mask in {"train": position < 8, "valid": position // 2 == 4, "test": position >= 10}.items():
            log[mask].to_csv(directory / f"{part}.csv", index=False)
        summary = DatasetSummary.from_dataset(select_split(directory)[1])
        jobs = compose_jobs(["model=distilled", "model.teacher=blend,learned"])
        curve_ids.append([compute_curve_id(job.config, summary) for job in jobs])
    assert [first == second for first, second in zip(*curve_ids, strict=True)] == [True, False]
