"""`embscale compare` and the per-user scores, against metrics computed from served lists."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from embscale.api.comparison import compare, load_user_scores
from embscale.comparison.output import format_latex
from embscale.comparison.scores import build_groups
from embscale.comparison.table import compare_methods
from embscale.data.stored import load_original_ids
from embscale.launch.maintenance import refresh_study
from embscale.runtime.errors import UserError
from embscale.study.record import TEST
from embscale.study.store import Study
from embscale.training.weights import load_scorer
from tests.report.support import HOSTILE, compile_latex
from tests.support import TINY, make_random_dataset, train_in_process

RECALL = "test_recall@20"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """BPR at two widths with three seeds, BPR_Drop at one with two, and two settings of the SVD with one."""
    directory = tmp_path_factory.mktemp("compare")
    common = *TINY, "logger=none", "trainer.max_epochs=3", "trainer.keep_weights=all", f"dataset.name={HOSTILE}"
    train_in_process(directory, *common, "model.dim=2,8", "seed=1,2,3")
    train_in_process(directory, *common, "model.dim=8", "seed=1,2", "loss=drop")
    train_in_process(directory, *common, "model.dim=4", "model=svd", "model.popularity_power=0,-1")
    return Study.open(directory)


@pytest.fixture
def released(study, tmp_path):
    """That study as release 0.2 stores it: no ranks, and weights for one seed of each width."""
    copy = Study.open(shutil.copytree(study.path, tmp_path / "released"))
    for record in copy.read_records():
        directory = copy.get_cell_directory(record.id)
        (directory.path / "target_ranks.npy").unlink()
        if record.seed > 1:
            shutil.rmtree(directory.weights)
    return copy


def select_records(study, dim, loss="default"):
    return [record for record in study.read_records() if (record.model, record.loss, record.dim) == ("bpr", loss, dim)]


def compute_recalls(study, record, is_counted):
    """Return recall@20 by user index from a full sort, over the test pairs that satisfy `is_counted(user, item)`."""
    data, recalls = study.load_dataset(record.data.fingerprint), {}
    scores = (
        load_scorer(study, record).score_grid(torch.arange(data.n_users), torch.arange(data.n_items)).detach().numpy()
    )
    for part in (data.train, data.valid):
        scores[part.users, part.items] = -np.inf
    for user in range(data.n_users):
        if targets := {item for item in data.test.items[data.test.users == user] if is_counted(user, item)}:
            recalls[user] = len(targets & {*np.argsort(-scores[user])[:20]}) / len(targets)
    return recalls


def test_each_method_is_at_its_best_width_and_tested_against_plain_bpr(study):
    table = compare(study.path).query("metric == @TEST")
    valid = {dim: np.mean([r.metrics["valid_ndcg@20"] for r in select_records(study, dim)]) for dim in (2, 8)}
    baseline, drop = table.iloc[0], table.iloc[1]
    assert (baseline.model, baseline.loss, baseline.dim) == ("bpr", "default", max(valid, key=valid.get))
    assert drop["mean"] == pytest.approx(np.mean([r.metrics[TEST] for r in select_records(study, 8, "drop")]))
    assert [*table.difference] == pytest.approx([*table["mean"] - baseline["mean"]])
    assert [*table.covers] == ["", "seeds users", "users", "users"]
    assert [*table.is_best] == [mean == table["mean"].max() for mean in table["mean"]]


def test_p_values_are_corrected_over_the_whole_table(study):
    table = compare(study.path, by="item_popularity").dropna(subset="p_value")
    lowest = table.loc[table.uncorrected_p_value.idxmin()]
    assert len(table) == 3 * 2 * 3
    assert lowest.p_value == pytest.approx(min(len(table) * lowest.uncorrected_p_value, 1))


def test_one_seed_gives_the_paired_t_test_of_the_user_scores(study):
    scores = load_user_scores(study.path, model="svd").pivot(index="user", columns="settings", values=RECALL)
    table = compare(study.path, model="svd", metric="recall@20", baseline="model=svd model.popularity_power=-1e0")
    assert table.settings[0] == "model.popularity_power=-1"
    assert table.p_value[1] == pytest.approx(stats.ttest_rel(*scores.to_numpy().T).pvalue)


def test_user_scores_have_the_original_ids(study):
    record = select_records(study, 8)[0]
    ids = load_original_ids(study.load_dataset(record.data.fingerprint), "user").to_pylist()
    scores = load_user_scores(study.path, model="bpr", dim=8).query("cell == @record.id").set_index("user")
    expected = compute_recalls(study, record, lambda user, item: True)
    assert scores[RECALL].to_dict() == pytest.approx({ids[user]: value for user, value in expected.items()})
    assert scores[TEST].mean() == pytest.approx(record.metrics[TEST])


@pytest.mark.parametrize("grouping", ["user_activity", "item_popularity"])
def test_a_group_counts_only_its_own_targets(study, grouping):
    records = select_records(study, 8)
    data = study.load_dataset(records[0].data.fingerprint)
    table = compare(study.path, dim=8, metric="recall@20", by=grouping).query("is_baseline").set_index("group")
    for group in build_groups(data, grouping):

        def is_counted(user, item, group=group):
            count = data.train.counts[user] if grouping == "user_activity" else data.popularity[item]
            return group.low <= count <= (np.inf if group.high is None else group.high)

        recalls = [[*compute_recalls(study, record, is_counted).values()] for record in records]
        assert table.loc[group.name, ["mean", "users"]].tolist() == pytest.approx([np.mean(recalls), len(recalls[0])])


@pytest.mark.parametrize("grouping", ["user_activity", "item_popularity"])
@pytest.mark.parametrize("seed", range(3))
def test_groups_partition_the_test_pairs(grouping, seed):
    data = make_random_dataset(seed, 200, 100)
    masks = np.array([group.build_mask(data) for group in build_groups(data, grouping)])
    assert (masks.sum(0) == 1).all()
    assert masks.mean(1) == pytest.approx([1 / 3] * 3, abs=0.15)


def test_a_released_study_gives_the_same_means_and_says_which_seeds_are_missing(study, released, embscale):
    for arguments, columns in (({}, "mean"), ({"by": "user_activity", "metric": "ndcg@20"}, "p_value")):
        actual, expected = (compare(source.path, **arguments) for source in (released, study))
        pd.testing.assert_series_equal(actual[columns], expected[columns], atol=1e-4)
    assert [*compare(released.path, metric="recall@20").covers] == ["", "seeds users", "users", "users"]
    actual, expected = (load_user_scores(source.path) for source in (released, study))
    pd.testing.assert_frame_equal(actual, expected.assign(**{RECALL: expected[RECALL].where(expected.seed == 1)}))
    assert {*compare(released.path, by="item_popularity").seeds} == {1}
    assert "Some seeds are left out" in embscale("compare", released.path, "--by", "item_popularity")


def test_the_baseline_can_be_another_width_or_loss(study):
    table = compare(study.path, model="bpr", dim=8, metric="ndcg@20", baseline=["bpr", "model.dim=2"])
    assert [*zip(table.loss, table.dim, strict=True)] == [("default", 2), ("default", 8), ("drop", 8)]
    assert compare(study.path, baseline="loss=drop").method[0].startswith("BPR_Drop")


def test_tuning_keeps_the_setting_that_is_best_on_validation(study):
    best = max((r for r in study.read_records() if r.model == "svd"), key=lambda r: r.metrics["valid_ndcg@20"])
    table = compare(study.path, metric="ndcg@20", baseline="svd", tuned=True)
    assert [*table.model] == ["svd", "bpr", "bpr"]
    assert table["mean"][0] == best.metrics[TEST]


def test_the_command_prints_and_writes_the_same_table(study, embscale, tmp_path):
    output = embscale("compare", study.path, "--metric", "ndcg@10,coverage@20", "--out", tmp_path / "new/table.CSV")
    table, expected = pd.read_csv(tmp_path / "new/table.CSV"), compare(study.path, metric=["ndcg@10", "coverage@20"])
    numbers = ["mean", "difference", "margin", "p_value"]
    pd.testing.assert_frame_equal(table[numbers], expected[numbers])
    assert {*table.dataset} == {f"'{HOSTILE}"}
    assert f"*{table['mean'][:4].max():.4f}" in output
    assert f"Holm's correction for {table.p_value.count()} comparisons" in output


def test_latex_has_the_best_in_bold_and_marks_significant_differences(study):
    (table,) = compare_methods(study, metrics=["ndcg@20"])
    baseline, *entries = table.entries
    for entry, p_value in zip(entries, (0.05, 0.051, 0.001), strict=True):
        entry.p_value = p_value
    rows = re.findall(r"& \d+ & (.*) \\\\", format_latex(table))
    assert [r"\textbf" in row for row in rows] == [entry.is_best for entry in table.entries]
    marks = [r"\dagger" if entry.mean > baseline.mean else r"\ddagger" for entry in entries]
    assert [re.findall(r"\\d+agger", row) for row in rows] == [[], marks[:1], [], marks[2:]]


@pytest.mark.slow
def test_the_latex_compiles_and_fits_the_page(study, embscale, tmp_path, require):
    embscale("compare", study.path, "--out", tmp_path / "all.tex")
    embscale("compare", study.path, "--by", "user_activity", "--out", tmp_path / "groups.tex")
    assert "Overfull" not in compile_latex(require, tmp_path / "all.tex", tmp_path / "groups.tex")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--baseline model=sgl", "matches the baseline model=sgl; there are model=bpr"),
        ("--baseline model=svd --dim 8", "matches the baseline model=svd at --dim 8"),
        ("--baseline model.dim=wide", "must be a positive integer"),
        ("--dim 3", "--dim 3; there are 2, 4, 8"),
        ("--dim x", "expected integers"),
        ("--metric valid_ndcg@20", "there are coverage@5"),
        ("--metric coverage@20 --by user_activity", "not a mean over users"),
        ("--dataset other", "no finished cell has --dataset other"),
        ("--out table.pdf", "must end in .tex or .csv"),
    ],
)
def test_bad_arguments_name_the_cause(study, embscale, arguments, message):
    assert message in embscale("compare", study.path, *arguments.split(), expect=2)


def test_bad_python_arguments_and_the_results_file_are_refused(study, embscale):
    with pytest.raises(UserError, match="dim must be one or more integers"):
        compare(study.path, dim="8")
    refresh_study(study)
    assert "overwrite" in embscale("compare", study.path, "--out", study.path / "results.csv", expect=2)


def test_refitted_cells_compare_only_with_each_other(tmp_path):
    train_in_process(tmp_path, *TINY, "logger=none", "model=svd", "model.dim=2,4", "protocol.refit=false,true")
    study = Study.open(tmp_path)
    (table,) = compare_methods(study, dims=[2, 4])
    assert [method.curve.is_refitted for method in table.methods] == [True, True]
    assert table.notes == ["Not compared: 1 curve with protocol.refit=false, unlike the baseline."]
    (table,) = compare_methods(study, dims=[4], baseline="protocol.refit=false")
    assert [method.curve.is_refitted for method in table.methods] == [False, True]
