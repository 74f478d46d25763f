"""Tables of results as other tools write them, and the statistics of their curves."""

import csv
import math

import numpy as np
import pandas as pd
import pytest

from embscale.analysis.csv_import import read_results_table
from embscale.runtime.errors import UserError
from tests.analysis.support import list_shape_rows

DIMS = [2**n for n in range(5, 13)]
LEVELS = {"bpr": [0.1, 0.2, 0.3, 0.25, 0.2, 0.31, 0.25, 0.2], "sgl": [0.1 + 0.02 * math.log(dim) for dim in DIMS]}
FRAME = pd.DataFrame(
    [
        ("films", model, dim, seed, round(level + (seed - 2) * 0.001 * (-1) ** n, 6))
        for model, levels in LEVELS.items()
        for n, (dim, level) in enumerate(zip(DIMS, levels, strict=True))
        for seed in (1, 2, 3)
    ],
    columns=["dataset", "model", "dim", "seed", "test_ndcg@20"],
)
CLEAN = FRAME.to_csv(index=False)


@pytest.fixture
def read_rows(tmp_path):
    def read_text(text, by=None):
        (tmp_path / "results.csv").write_bytes(text.encode())
        return list_shape_rows(read_results_table(tmp_path / "results.csv", by=by).curves)

    return read_text


def test_figures_of_a_curve(read_rows):
    bpr, sgl = read_rows(CLEAN)
    assert (bpr["shape"], bpr["peaks"], bpr["valley"], bpr["best_dim"], bpr["chosen_on"]) == (
        "double-peak",
        "128 1024",
        "512",
        1024,
        "test",
    )
    assert (
        bpr["stages"]
        == "clean learning 32 to 128; noise memorisation 128 to 512; sweet 512 to 1024; overfitting 1024 to 4096"
    )
    assert (bpr["gain_over_128"], bpr["loss_at_widest"]) == pytest.approx((0.31 / 0.3 - 1, 1 - 0.2 / 0.31))
    assert bpr["test_ndcg@20_margin"] == pytest.approx(2.145 * (16e-6 / 14 / 3) ** 0.5, rel=1e-3)
    assert sgl["shape"] == "logarithmic"
    assert (sgl["log_a"], sgl["log_b"], sgl["log_r2"]) == pytest.approx((0.1, 0.02, 1), abs=1e-5)


def test_the_fit_of_noise_is_followed_along_each_move(read_rows):
    fitted = FRAME.assign(noisy_fit=np.log2(FRAME.dim) * (0.05 + 0.001 * (FRAME.seed - 2)))
    bpr, sgl = read_rows(fitted.to_csv(index=False))
    assert bpr["noisy_fit_change"].split("; ")[1:3] == [
        "+0.100 ± 0.005 in the fall from 128 to 512",
        "+0.050 ± 0.002 in the rise from 512 to 1024",
    ]
    assert sgl["noisy_fit_change"] == "+0.350 ± 0.017 in the rise from 32 to 4096"


def test_the_width_is_chosen_on_validation(read_rows):
    valid = FRAME["dim"].map({64: 0.496, 256: 0.5}).fillna(0.1)
    row = read_rows(FRAME.assign(**{"valid_ndcg@20": valid}).to_csv(index=False))[0]
    assert (row["best_dim"], row["smallest_dim_within_1%"], row["chosen_on"]) == (256, 64, "validation")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffResults, January\r\n\r\n" + CLEAN.replace("\n", "\r\n") + ",,,,\r\n",
        FRAME.to_csv(sep=";", decimal=",", index=False),
        FRAME.sample(frac=1, random_state=0).to_csv(sep="\t"),
        FRAME.rename(columns={"dim": "Embedding Size", "test_ndcg@20": "Test NDCG@20", "seed": " Seed"}).to_csv(
            quoting=csv.QUOTE_ALL
        ),
        FRAME.assign(dim=FRAME["dim"].map("{:,}".format), wall=np.arange(48), params=FRAME["dim"] * 9).to_csv(
            index=False
        ),
        FRAME.assign(dim=FRAME["dim"] * 1.0, **{"test_ndcg@20": FRAME["test_ndcg@20"].map("{:.4%}".format)}).to_csv(
            index=False
        ),
        CLEAN.replace(",", " , ") + CLEAN,
        CLEAN.replace("films,bpr", "Films,BPR", 2),
        CLEAN + "films,bpr,32,mean,0.1\nfilms,bpr,32,std,0.001\n",
        FRAME.assign(width=1, seconds="00:01:23", node=FRAME["seed"], epochs=np.arange(48) // 5, loss="NaN").to_csv(),
        FRAME.assign(**{"valid_ndcg@20": np.where(FRAME["dim"] < 100, 0.2, np.nan)}).to_csv(),
    ],
    ids=[
        "windows",
        "european",
        "shuffled",
        "renamed",
        "outcomes",
        "percent",
        "twice",
        "capitals",
        "summaries",
        "extras",
        "part validated",
    ],
)
def test_tables_as_people_save_them(read_rows, text):
    pd.testing.assert_frame_equal(pd.DataFrame(read_rows(text)), pd.DataFrame(read_rows(CLEAN)), rtol=1e-6)


def test_a_crashed_run_is_no_result(read_rows):
    crashed = FRAME.assign(State="finished").to_csv(index=False) + "films,bpr,1024,4,0,crashed\n"
    assert read_rows(crashed)[0] == read_rows(CLEAN)[0] | {"unfinished_cells": 1}


def test_a_seed_with_high_scores_does_not_win_its_width(read_rows):
    rows = [("d", "m", dim, seed, 0.2 + dim / 1000 + seed / 50) for dim in (2, 4, 8) for seed in (1, 2, 3)]
    assert read_rows(pd.DataFrame([*rows[2:]], columns=FRAME.columns).to_csv())[0]["best_dim"] == 8


def test_seeds_that_do_not_differ_show_no_noise(read_rows):
    same = FRAME.assign(**{"test_ndcg@20": FRAME.groupby(["model", "dim"])["test_ndcg@20"].transform("first")})
    assert {row["shape"] for row in read_rows(same.to_csv())} == {"undetermined"}


@pytest.mark.parametrize(
    "both",
    [
        pd.concat([FRAME.assign(lr=0.1), FRAME.assign(lr=0.2)]),
        pd.concat([FRAME.assign(lr=0.1), FRAME.assign(lr=0.2, seed=FRAME["seed"] + 3)]),
        FRAME.assign(lr=np.where(FRAME["dim"] < 200, 0.1, 0.2)),
    ],
    ids=["same seeds", "other seeds", "other widths"],
)
def test_a_column_that_may_be_a_setting_is_refused_until_it_is_named(read_rows, both):
    with pytest.raises(UserError, match=r"differ in lr \(0.1, 0.2\) for bpr on films.* --by lr, or"):
        read_rows(both.to_csv())
    rows = read_rows(both.to_csv(), ["LR"])
    assert [(row["settings"], row["seeds"]) for row in rows] == [("lr=0.1", 3), ("lr=0.2", 3)] * 2


def test_by_alone_says_that_no_column_is_a_setting(read_rows):
    assert read_rows(FRAME.assign(fold=FRAME["seed"]).to_csv(), []) == read_rows(CLEAN)


def test_a_setting_is_one_number_however_it_is_spelt(read_rows):
    spelled = FRAME.assign(lr=FRAME["seed"].map({1: "0.0001", 2: "0.0001", 3: "1.00E-04"}))
    assert read_rows(spelled.to_csv(), ["lr"]) == read_rows(FRAME.assign(lr="0.0001").to_csv(), ["lr"])


def test_an_empty_setting_is_the_default(read_rows):
    both = pd.concat([FRAME.assign(settings=""), FRAME.assign(settings="loss=drop 'a=b c'")])
    assert [row["settings"] for row in read_rows(both.to_csv())] == ["", "loss=drop a=b c"] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "needs a header with the columns"),
        (FRAME.drop(columns="seed").to_csv(), "no column seed"),
        (FRAME.rename(columns={"test_ndcg@20": "ndcg@20"}).assign(split="valid").to_csv(), "no column test_ndcg@20"),
        (CLEAN + "films,bpr,32,1,0.9\n", "line 2 of results.csv and line 50 .* different results"),
        (
            FRAME.assign(lr=1).to_csv(index=False) + "films,bpr,32,1,0.9,1\n",
            "Remove one, or give each its own seed",
        ),
        (FRAME.assign(**{"valid_ndcg@20": 1, "val NDCG@20": 2}).to_csv(), "several columns for valid_ndcg@20"),
        (CLEAN + "films,bpr,wide,1,0.9\n", "line 50 .* not a positive whole number"),
        (CLEAN + "films,bpr,8,1,good\n", "line 50 .* not a number"),
        (CLEAN + "films,bpr,8,1,0,9\n", "line 50 .* more values than the header"),
    ],
    ids=range(9),
)
def test_unclear_tables_name_the_cause(read_rows, text, message):
    with pytest.raises(UserError, match=message):
        read_rows(text)
