"""The commands of docs/production.md on a sample of a real log, for three nights."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import embscale as package
from tests.production.support import compute_ndcg, get_vectors
from tests.serving.support import read_files
from tests.support import ROOT


@pytest.mark.slow
def test_three_nights_of_which_the_second_is_broken(fixtures, embscale, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = pd.read_csv(fixtures / "data/online-retail/transactions.csv.xz", dtype=str).dropna()
    log = log.set_axis(["invoice", "item", "quantity", "date", "user"], axis=1)
    log = log[log["user"].astype(float) % 3 == 0]
    days = (pd.to_datetime(log["date"]) - pd.Timestamp("2011-10-04")).dt.days
    manual = (ROOT / "docs/production.md").read_text()
    choose, first_refit, _, nightly, *_ = map(shlex.split, re.findall(r"^    embscale (.*)", manual, re.MULTILINE))

    def run_night(rows, expect=0):
        rows.to_csv("clicks.csv", index=False)
        return embscale(*nightly, expect=expect)

    log[days < 0].to_csv("clicks.csv", index=False)
    embscale(*choose)
    embscale(*first_refit)
    run_night(log[days < 1])
    old, old_files = package.load("model"), read_files(tmp_path / "model")

    second = log[days < 2]
    shuffled = second.assign(user=np.random.default_rng(0).permutation(second["user"]))
    assert re.search("timestamp.*FAILED", run_night(second[: len(second) // 5], expect=2))
    assert re.search("agreement.*FAILED", run_night(shuffled, expect=2))
    assert read_files(tmp_path / "model") == old_files

    run_night(log[days < 3].assign(location_id=lambda rows: rows.index % 50))
    new = package.load("model")
    assert new.artifact.latest_time > old.artifact.latest_time
    (old_users, old_items), (new_users, new_items) = get_vectors(old), get_vectors(new)
    new_users, new_items = new_users.loc[old_users.index], new_items.loc[old_items.index]
    seen, future = log[days < 3], log[days >= 3]
    expected = compute_ndcg(old_users, old_items, seen, future)
    mixed_items = pd.concat([old_items[::2], new_items[1::2]])
    for users, items in ((old_users, new_items), (new_users, old_items), (old_users, mixed_items)):
        assert compute_ndcg(users, items, seen, future) > 0.95 * expected
    folded = new.embed_new_users(seen[seen["user"].isin({*old.user_ids[::3]} & {*future["user"]})])
    expected = compute_ndcg(old_users.loc[folded.index], old_items, seen, future)
    assert compute_ndcg(folded, new_items, seen, future) > 0.95 * expected  # so they got the items' rotation

    run_night(log[(days >= -300) & (days < 10)])
    assert package.load("model").artifact.latest_time > new.artifact.latest_time
