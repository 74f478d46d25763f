"""A small log, and `embscale choose` with its cells run in this process."""

from pathlib import Path

import numpy as np
import pandas as pd

from embscale.api import choosing
from embscale.launch.machine import Machine
from embscale.search import tuning
from embscale.study.searched import SearchState
from tests.support import InProcessExecutor

RNG = np.random.default_rng(0)
PREFERENCES = RNG.normal(size=(120, 3)) @ RNG.normal(size=(3, 60)) + RNG.gumbel(size=(120, 60))
CLICKS = pd.DataFrame(
    [(user, item) for user, row in enumerate(PREFERENCES) for item in RNG.permutation(np.argsort(-row)[:12])],
    columns=["user", "item"],
)
TIMED_CLICKS = CLICKS.assign(timestamp=1_700_000_000 + 600 * RNG.permutation(len(CLICKS)))
STUDY = "multirun/choose"


class InProcessPool(InProcessExecutor):
    machine = Machine(1, 2**33)

    def __init__(self, spare_workers):
        super().__init__()


def patch_choose(patch, directory, has_figures=False):
    """Run cells in this process and in `directory`, with one alternative value per setting and a short training."""
    patch.setattr(choosing, "WorkerPool", InProcessPool)
    patch.setattr(tuning, "GRIDS", {name: values[:1] for name, values in tuning.GRIDS.items()})
    patch.setattr("embscale.solvers.network.MAX_STEPS", 4)
    patch.setattr("embscale.solvers.learned.MAX_FOLDS", 1)
    if not has_figures:
        patch.setattr("embscale.launch.summary.write_figures", lambda *_, **__: None)
        patch.setattr(choosing, "_reserve_report_seconds", lambda: 0)
    patch.chdir(directory)


def get_state_path(study=STUDY):
    (path,) = Path(study, "searches").glob("*.json")
    return path


def read_state(study=STUDY):
    return SearchState.read(get_state_path(study))
