"""`Events` against plain Python."""

import numpy as np
import pytest

from embscale.runtime.events import Events


def list_rows(events):
    return list(zip(events.users, events.items, events.times, events.types, strict=True))


def build_events(rows):
    users, items, times, types = map(np.array, zip(*rows, strict=True))
    return Events.from_rows(users, items, 7, times, types)


@pytest.mark.parametrize("seed", range(3))
def test_rows_stay_ordered_by_user_and_time(seed):
    rng = np.random.default_rng(seed)
    columns = rng.integers(6, size=80), rng.integers(9, size=80), rng.integers(-4, 5, 80) / 2, rng.integers(3, size=80)
    rows = list(zip(*columns, strict=True))
    expected, events = sorted(rows, key=lambda row: (row[0], row[2])), build_events(rows)
    assert list_rows(events) == expected
    assert list_rows(Events.concatenate([build_events(rows[:50]), build_events(rows[50:])])) == expected
    assert list_rows(events.select_targets()) == [row for row in expected if row[3] == 0]
    selected = [(index, *row[1:]) for index, user in enumerate((4, 6, 1)) for row in expected if row[0] == user]
    assert list_rows(events.select_users(np.array([4, 6, 1]))) == selected


def test_a_trend_halves_with_each_half_life_and_ignores_other_types():
    events = build_events([(0, time, float(time), int(time == 9)) for time in range(11)])
    assert events.period == 1
    np.testing.assert_allclose(events.compute_trend(12, half_life=2)[6:], [0.25, 0.5**1.5, 0.5, 0, 1, 0], atol=1e-5)


@pytest.mark.parametrize("stray_time", [2000.0, 1e9])
def test_a_stray_row_in_the_future_changes_no_other_age(stray_time):
    times, items = np.arange(1000.0), np.zeros(1000, np.int32)
    clean, stray = (Events(np.array([0, 1000]), items, column) for column in (times, np.append(times[:-1], stray_time)))
    np.testing.assert_allclose(stray.compute_ages(), clean.compute_ages(), rtol=0.02, atol=0.02)
