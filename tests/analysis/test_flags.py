"""Flags on cells whose stopping rule limits their score."""

import pytest

from embscale.analysis.advice import advise_datasets
from embscale.analysis.curves import CellResult, Curve
from embscale.study.record import TEST, VALID


@pytest.mark.parametrize(
    ("valid", "best_epoch", "reason", "flags"),
    [
        (0.3, 40, "patience", []),
        (0.14, 20, "patience", ["plateau"]),
        (0.3, 3, "patience", ["early"]),
        (0.3, 300, "max_epochs", ["capped"]),
    ],
)
def test_flags(valid, best_epoch, reason, flags):
    assert (
        CellResult(
            8, 1, "done", {"valid_ndcg@20": valid, "best_epoch": best_epoch}, reason, {"valid_ndcg@20": 0.13}
        ).flags
        == flags
    )


@pytest.mark.parametrize(("stalled", "has_caveat"), [(8, False), (16, True)])
def test_the_advice_says_if_the_next_narrower_width_stalled(stalled, has_caveat):
    levels = {8: 0.2, 16: 0.2, 32: 0.3, 64: 0.3} | {stalled: 0.1}
    runs = [
        CellResult(dim, 1, "done", {VALID: level, TEST: level}, "patience", {VALID: 0.1, TEST: 0.1})
        for dim, level in levels.items()
    ]
    (advice,) = advise_datasets([Curve("films", "bpr", "default", {}, runs)])
    assert "at width 32" in advice.headline
    assert ("Longer training may make 16 enough" in " ".join(advice.details)) == has_caveat
