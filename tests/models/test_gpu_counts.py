"""What a step asks of a GPU, counted from shapes. These hold on any machine, unlike times."""

from importlib.util import find_spec

import pytest

from benchmarks import counts
from embscale.ops.tiling import MAX_PAIRS
from embscale.ranking.scorer import Scorer
from tests.support import MODELS


@pytest.fixture(autouse=True)
def _triton(require):
    require(find_spec("triton"), "Triton")


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["ML-100K", "Douban"])
@pytest.mark.parametrize("name", ["bpr", "neumf", "lightgcn", "sgl"])
@pytest.mark.parametrize("dim", [64, 4096, 65536])
def test_a_step_asks_less_than_plain_pytorchs(shape, name, dim):
    data = counts.generate_dataset(shape)
    counted = counts.count_embscale_cell(data, [f"model={name}", f"model.dim={dim}"], evaluate=False)
    plain = counts.count_plain_step(data, name, dim)
    assert counted.step.waits == 0
    assert counted.least_bytes / 100 < counted.step.bytes < plain.bytes
    assert counted.step.launches <= plain.launches or dim > 4096
    if name == "bpr" or (name, shape) == ("neumf", "Douban"):
        assert counted.step.bytes < 1.5 * counted.least_bytes


@pytest.mark.slow
def test_a_bpr_step_on_millions_of_rows_touches_its_batchs_alone():
    step = counts.count_embscale_cell(
        counts.generate_dataset("Amazon Books"), ["model=bpr", "model.dim=16"], evaluate=False
    ).step
    assert step.bytes < 20 * 3 * 2048 * 16 * 4  # twenty passes over the batch's rows


def limit_head_tiles(monkeypatch):
    """Score only two tiles per grid with NeuMF's MLP. The other thousand have the same shape at every width."""
    add_head = Scorer._add_head

    def add_two_tiles(scorer, head, scores, users, items):
        user_count = 2 * MAX_PAIRS[True] // len(items)
        add_head(scorer, head, scores[:user_count], users[:user_count], items)

    monkeypatch.setattr(Scorer, "_add_head", add_two_tiles)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dim"), [("ML-100K", 65536), ("Douban", 64), ("Douban", 4096), ("Douban", 65536)])
@pytest.mark.parametrize(
    "settings", [*([f"model={name}"] for name in MODELS), ["model=lightgcn", "loss=softmax"]], ids=str
)
def test_the_plan_covers_the_peak_even_without_the_kernels(shape, dim, settings, monkeypatch):
    if dim > 64:
        limit_head_tiles(monkeypatch)
    cell = counts.count_embscale_cell(counts.generate_dataset(shape), [*settings, f"model.dim={dim}"], kernels=False)
    assert cell.peak_bytes <= cell.planned_bytes <= 1.7 * cell.peak_bytes + 2**29


def test_the_counts_of_a_dense_bpr_step_are_those_worked_out_by_hand():
    """The table is read for the scores, and then the weights and both moments are read and written once."""
    cell = counts.count_embscale_cell(
        counts.generate_dataset("ML-100K"), ["model=bpr", "model.dim=4096"], evaluate=False
    )
    assert cell.least_bytes == 6 * 2625 * 4096 * 4
    assert cell.step.bytes == pytest.approx(7 / 6 * cell.least_bytes, rel=0.01)
