import numpy as np
import pytest

from embscale.study.store import Study
from tests.support import BUILTIN_MODELS, train_in_process


@pytest.fixture(scope="session")
def clicks():
    """Each user's items. Some items have one user, so the split leaves a few of them untrained."""
    rng = np.random.default_rng(0)
    return {f"{user:03}": {f"=i{item}" for item in rng.choice(60, 12)} | {f"rare{user}"} for user in range(40)}


@pytest.fixture(scope="session")
def study(tmp_path_factory, clicks):
    """A cell of every built-in model. The data file has been deleted."""
    directory = tmp_path_factory.mktemp("production")
    rows = "".join(f"{user},{item}\n" for user in clicks for item in sorted(clicks[user]))
    (path := directory / "clicks.csv").write_text(f"user,item\n{rows}")
    sweep = f"model={','.join(BUILTIN_MODELS)}", "model.dim=70", "trainer.max_epochs=6", "protocol.patience=2"
    train_in_process(directory / "study", "dataset=file", f"dataset.path={path}", *sweep, "logger=none")
    path.unlink()
    return Study.open(directory / "study")
