"""`embscale choose`, with its cells run in this process."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embscale as package
from embscale.analysis.snapshot import StudySnapshot
from embscale.launch.machine import Machine
from embscale.search.runner import TrialRunner
from embscale.search.search import Search
from embscale.study.store import Study
from tests.api.support import CLICKS, PREFERENCES, STUDY, InProcessPool, get_state_path, patch_choose, read_state


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The result of an uninterrupted search up to width 16, and its study's path."""
    with pytest.MonkeyPatch.context() as patch:
        patch_choose(patch, directory := tmp_path_factory.mktemp("finished"))
        return package.choose(CLICKS, max_dim=16), directory / STUDY


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)


@pytest.fixture
def copied(finished, in_process):
    """The finished result, with a copy of its study at the default path."""
    shutil.copytree(finished[1], STUDY)
    return finished[0]


def get_unfinished_message():
    return read_state().get_unfinished_message(Study.open(Path(STUDY)).read_records())


def forbid_search(patch):
    patch.setattr(Search, "__iter__", lambda _: pytest.fail("the search ran again"))


def test_command_prints_the_split_curve_baselines_and_advice(embscale, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path, has_figures=True)
    CLICKS.assign(timestamp=1_700_000_000 + np.arange(len(CLICKS))).to_csv("clicks.csv", index=False)
    output = embscale("choose", "clicks.csv", "--max-dim", 1, "--minutes", 60, "dataset.split=random")
    (entry,) = json.loads((study := tmp_path / STUDY).joinpath("advice.json").read_text())
    assert re.search("dataset.split=random: .*ignored; this split was requested", " ".join(output.split()))
    assert re.findall(r"^none +(\w+)", output, re.MULTILINE) == ["popularity", "neighbours", "ease", "wide"]
    assert "at width 1," in output.partition("On clicks, use ")[2]
    assert "Its width costs" in output
    name, baseline = max(read_state().baselines.items(), key=lambda item: item[1].metrics["valid_ndcg@20"])
    caveats = " ".join(entry["caveats"])
    assert (
        f"A simple baseline beats it: {name}, the best baseline on validation, which tests at {baseline.test:.4f} ±"
        in caveats
    )
    assert all(re.search(r"\d ± 0.*\d ± 0", line) for line in output.splitlines() if line.startswith("none"))
    assert "unfinished" not in caveats
    assert entry["dim"] == entry["max_dim"] == 1
    assert entry["cell"] in embscale("recommend", study, "--user", 3)
    assert "The best model at each width" in (study / "report/index.html").read_text()
    assert not (study / ".scratch").exists()
    assert not (study / "wandb").exists()


def test_baselines_have_every_metric_of_a_cell(finished):
    state, record = read_state(finished[1]), Study.open(finished[1]).read_records()[0]
    for baseline in (*state.baselines.values(), state.teacher):
        assert baseline.metrics.keys() == record.metrics.keys()
        assert baseline.test == baseline.metrics["test_ndcg@20"]
    assert {key: state.baselines["popularity"].metrics[key] for key in record.popular} == pytest.approx(record.popular)
    best_ease = max(trial["score"] for trial in state.trials if trial["family"] == "ease")
    assert state.baselines["ease"].metrics["valid_ndcg@20"] == pytest.approx(best_ease)


def test_a_finished_search_is_reused_and_a_smaller_budget_applies(copied, monkeypatch):
    assert copied.curve["dim"].tolist() == [8, 16]
    assert "data:image/png" in copied._repr_html_()
    with monkeypatch.context() as patch:
        forbid_search(patch)
        assert package.choose(CLICKS, max_dim=16).cell == copied.cell
    assert package.choose(CLICKS, max_dim=4).dim == 4
    assert package.load(STUDY).item_vectors.shape[1] == 4
    assert package.load(STUDY, dim=copied.dim).cell == copied.cell
    copied.refit(pd.concat([CLICKS, CLICKS[:12].assign(user=999)])).save("model")
    assert "999" in package.load("model").user_ids


def test_an_interrupted_search_is_unfinished_until_it_resumes_to_the_same_result(finished, in_process, monkeypatch):
    evaluate_candidate, iter_events, keys = TrialRunner.evaluate_candidate, InProcessPool.iter_events, []

    def interrupt_one_trial(runner, candidate):
        keys.append(candidate.key)
        if len(keys) == 20:
            raise KeyboardInterrupt
        return evaluate_candidate(runner, candidate)

    def interrupt_second_cell(pool):
        yield next(iter_events(pool))
        raise KeyboardInterrupt

    monkeypatch.setattr(TrialRunner, "evaluate_candidate", interrupt_one_trial)
    with monkeypatch.context() as patch:
        patch.setattr(InProcessPool, "iter_events", interrupt_second_cell)
        for done_count in (0, 1):
            with pytest.raises(KeyboardInterrupt):
                package.choose(CLICKS, max_dim=16)
            assert sum(record.status == "done" for record in Study.open(Path(STUDY)).read_records()) == done_count
            assert "unfinished" in get_unfinished_message()
    resumed = package.choose(CLICKS, max_dim=16)
    assert get_unfinished_message() is None
    assert (resumed.cell, resumed.metrics) == (finished[0].cell, finished[0].metrics)
    assert len(keys) == len(set(keys)) + 1


def test_an_interrupted_search_for_another_budget_is_unfinished(copied, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrialRunner, "evaluate_candidate", lambda *_: pytest.fail("interrupted"))
        with pytest.raises(pytest.fail.Exception, match="interrupted"):
            package.choose(CLICKS, max_dim=32)
    assert "unfinished" in get_unfinished_message()
    assert package.choose(CLICKS, max_dim=16).cell == copied.cell
    assert get_unfinished_message() is None


def test_a_memory_limited_search_completes_with_more_memory(finished, in_process, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("embscale.solvers.distilled.Distilled.memory", lambda *_: 2**34)
        assert "The memory limit of 8" in " ".join(repr(package.choose(CLICKS, max_dim=16)).split())
        superseded = next(record for record in Study.open(Path(STUDY)).read_records() if record.dim == 16)
        directory = Study.open(Path(STUDY)).get_cell_directory(superseded.id)
        assert "distilled" not in {trial["family"] for trial in read_state().trials}
        forbid_search(patch)
        package.choose(CLICKS, max_dim=16)
    directory.write_record(superseded.model_copy(update={"status": "too_large"}))
    monkeypatch.setattr(InProcessPool, "machine", Machine(1, 2**34))
    assert package.choose(CLICKS, max_dim=16).cell == finished[0].cell
    assert (read_state().notes, read_state().required_memory) == ([], None)
    assert {record.status for record in Study.open(Path(STUDY)).read_records()} == {"done"}


def test_a_state_in_the_format_of_0_2_opens_and_gains_the_missing_metrics(copied, monkeypatch):
    expected, stored = read_state(), json.loads(get_state_path().read_text())
    keys = "fingerprint", "seed", "trials", "max_dim", "cells", "baselines", "teacher", "notes", "was_hurried"
    for baseline in (*stored["baselines"].values(), stored["teacher"]):
        del baseline["metrics"]
    get_state_path().write_text(json.dumps({key: stored[key] for key in keys} | {"max_dim": None, "cells": []}))
    assert "unfinished" in get_unfinished_message()
    get_state_path().write_text(json.dumps({key: stored[key] for key in keys}))
    get_state_path().with_suffix(".npz").unlink()
    advice = StudySnapshot(Study.open(Path(STUDY))).select_advice()
    assert advice.selection.record.id == copied.cell
    assert sum("with no interval" in line for line in advice.caveats) == len(expected.baselines) + 1
    assert get_unfinished_message() is None
    assert read_state().teacher.metrics == {"test_ndcg@20": expected.teacher.test}
    monkeypatch.setattr(TrialRunner, "evaluate_candidate", lambda *_: pytest.fail("a trial ran again"))
    assert package.choose(CLICKS, max_dim=16).cell == copied.cell
    assert read_state() == expected


def test_test_pairs_do_not_affect_the_choice(in_process, tmp_path):
    position, choices = CLICKS.groupby("user").cumcount(), []
    disliked = pd.DataFrame({"user": range(120), "item": PREFERENCES.argmin(1)})
    for name, test in (("liked", CLICKS[position >= 10]), ("disliked", disliked)):
        (directory := tmp_path / name).mkdir()
        parts = {"train": CLICKS[position < 8], "valid": CLICKS[position.between(8, 9)], "test": test}
        for part, rows in parts.items():
            rows.to_csv(directory / f"{part}.csv", index=False)
        choices.append(package.choose(directory, max_dim=16))
    first, second = ((c.model, c.dim, c.settings, c.curve["valid_ndcg@20"].tolist()) for c in choices)
    assert first == second
    assert choices[0].metrics["test_ndcg@20"] > 5 * choices[1].metrics["test_ndcg@20"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-dim 0", "positive integer"),
        ("--max-bytes 0", "positive integer"),
        ("--max-bytes 1 protocol.dtype=float16", "2 bytes of one float16 value"),
        ("protocol.dtype=int3", "one of float32"),
        ("--minutes 0", "above 0"),
        ("model=bpr", "remove model=bpr"),
        ("optimizer=sgd", "remove optimizer=sgd"),
        ("seed=1,2", "one value"),
        ("", "does not exist"),
    ],
)
def test_invalid_arguments_exit_before_writing_anything(embscale, in_process, tmp_path, arguments, message):
    assert message in embscale("choose", "clicks.csv", *arguments.split(), expect=2)
    assert not list(tmp_path.iterdir())
