import pytest

from embscale.runtime.threads import set_thread_count
from tests.reference import MODELS, replay_steps


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("tile", "threads"), [(8, 1), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_follows_recbole(name, tile, threads, kernels):
    set_thread_count(threads)
    assert replay_steps(name, tile=tile) < 1e-9


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "bpr")) for name in MODELS])
def test_follows_recbole_on_the_batchs_rows_alone(name):
    assert replay_steps(name, tile=5, few_rows=True) < 1e-9
