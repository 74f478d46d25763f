import numpy as np
import pytest
import torch

from embscale.ops.group import ProcessGroup
from embscale.ops.spectrum import compute_spectrum

SHAPES = {
    "flat": lambda n: np.ones(n),
    "power law": lambda n: np.arange(1, n + 1) ** -0.7,
    "spikes over a bulk": lambda n: np.where(
        np.arange(n) < 20, np.geomspace(40, 3, n).clip(3), np.linspace(1.5, 0.5, n)
    ),
    "collapsed": lambda n: 1.0 * (np.arange(n) < 7),
}


def make_table(rows, dim, values):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.standard_normal((n, len(values)))).Q for n in (rows, dim))
    return torch.from_numpy(left * values @ right.T).float()


def compute_effective_rank(values):
    shares = values[values > 0] / values.sum()
    return np.exp(-shares @ np.log(shares))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "dim"), [(300, 1), (300, 40), (40, 300), (900, 600), (600, 2000)])
def test_it_finds_known_singular_values(rows, dim, shape, monkeypatch):
    monkeypatch.setattr("embscale.ops.spectrum._MAX_ROWS", 250)
    values = SHAPES[shape](min(rows, dim))
    actual = compute_spectrum(make_table(rows, dim, values).split(64, 1), dim, ProcessGroup())
    assert actual.exact == (len(values) <= 256)
    assert actual.ranks[-1] == len(values)
    assert actual.values[:7] == pytest.approx(values[:7], rel=1e-3)
    assert actual.values == pytest.approx(
        values[np.array(actual.ranks) - 1], rel=1e-3 if actual.exact else 0.2, abs=2e-3
    )
    assert actual.effective_rank == pytest.approx(compute_effective_rank(values), rel=0.01 if actual.exact else 0.03)
