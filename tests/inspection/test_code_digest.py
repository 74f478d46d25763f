"""The digest of a user's code, and the identity of its cells."""

import importlib
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import nn

from embscale.inspection.code_digest import describe_user_code
from embscale.study.cell import Cell
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv
from tests.support import TINY, edit_example, prepare_cells, unload_examples

QUICK = *TINY, "logger=none", "trainer.max_epochs=3", "model.dim=8"

pytestmark = pytest.mark.usefixtures("examples")


def prepare_cell(*overrides):
    return prepare_cells("study", *QUICK, *overrides, config_dir="mine")[0]


def test_editing_the_code_makes_new_cells_and_a_comment_does_not():
    Path("helper.py").write_text("POWER = 2\ndef unit(rows):\n    return rows / rows.norm(POWER, 1, keepdim=True)\n")
    edit_example("cosine.py", "F.normalize", "helper.unit")
    edit_example("cosine.py", "import embscale", "import embscale\nimport helper")
    first = prepare_cell("model=cosine")
    edit_example(
        "cosine.py", "    def embed(self):", '    # a comment\n\n    def embed(self):\n        """And a docstring."""'
    )
    edit_example("helper.py", "POWER = 2", "UNUSED = 7\nPOWER = 2")
    ids = [first.id, prepare_cell("model=cosine").id]
    for change in [
        ("helper.py", "POWER = 2", "POWER = 1"),
        ("helper.py", "rows /", "rows *"),
        ("cosine.py", ".T /", ".T *"),
    ]:
        edit_example(*change)
        ids.append(prepare_cell("model=cosine").id)
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4
    assert run_cell(first, WorkerEnv(1)) == "failed"
    assert "no longer what this cell was made for" in first.directory.read_record().message


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("nn.CrossEntropyLoss()", "nn.CrossEntropyLoss(label_smoothing=0.5)"),
        ("torch.tanh", "torch.relu"),
        ("F.logsigmoid", "F.softplus"),
        ("torch.float32", "torch.float64"),
        ("np.add", "np.multiply"),
        ("pd.DataFrame({'a': [1, 2]})", "pd.DataFrame({'a': [1, 3]})"),
        ("sparse.csr_array([[1, 0]])", "sparse.csr_array([[0, 1]])"),
        ("wraps(abs)(lambda x: x)", "wraps(abs)(lambda x: -x)"),
        ("torch.no_grad()(lambda x: x)", "torch.no_grad()(lambda x: -x)"),
        ("partial(F.normalize, p=1)", "partial(F.normalize, p=2)"),
    ],
)
def test_a_value_that_the_code_refers_to_is_in_the_digest(before, after):
    def compute_digest(value):
        names = {
            "nn": nn,
            "torch": torch,
            "F": F,
            "np": np,
            "pd": pd,
            "sparse": sparse,
            "wraps": wraps,
            "partial": partial,
        }
        code = (
            f"X, RANDOM = {value}, np.random.default_rng()\nclass Mine:\n    def loss(self):\n        return X, RANDOM"
        )
        exec(code, names := names | {"__name__": "__main__"})
        return describe_user_code(names["Mine"]).digest

    assert compute_digest(before) == compute_digest(before) != compute_digest(after)


def test_an_argument_that_is_false_or_0_counts_and_a_default_is_itself():
    edit_example(
        "cosine.py", "temperature: float = 0.2", "temperature: float = 0.2, bias: bool = True, floor: int | None = None"
    )
    settings = [], ["+model.bias=true"], ["+model.bias=false"], ["+model.floor=0"]
    plain, true, *others = (prepare_cell("model=cosine", *more).id for more in settings)
    assert plain == true
    assert len({plain, *others}) == 3


PORTABLE = """
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

class Side(Enum):
    USER = 1

class Pair(NamedTuple):
    left: int = 0

@dataclass
class Options:
    rate: float = 0.5

class Mine:
    scale: int = 2
    def __init__(self, options: Options = Options(), *rest, name=None):
        self.values = [f"{name!r:>{self.scale}}" for _ in rest if not Side.USER or Pair()]
    @staticmethod
    def choose(value):
        return (lambda x: -x)(value) if value is not None else ...
"""


def test_the_digest_is_the_same_under_every_version_of_python():
    """The value is the same under Python 3.14 and 3.15, whose bytecode differs."""
    Path("helper.py").write_text(PORTABLE)
    unload_examples()
    assert describe_user_code(importlib.import_module("helper").Mine).digest == "dab48f6d50ced113"


def test_a_file_that_was_edited_after_its_import_does_not_pass_for_the_loaded_code():
    loaded = importlib.import_module("cosine").Cosine
    edit_example("cosine.py", ".T /", ".T *")
    assert describe_user_code(loaded).digest != describe_user_code(importlib.import_module("cosine").Cosine).digest


def test_a_cell_that_was_stored_under_the_bytecode_digest_keeps_its_id():
    new = prepare_cell("model=cosine")
    code = describe_user_code(importlib.import_module("cosine").Cosine)
    old = Cell.from_config(new.config.replace_values("model", code=code.bytecode_digest), new.data)
    old.directory.path.mkdir(parents=True)
    old.record_status("incomplete")
    assert prepare_cell("model=cosine").id == old.id != new.id


def test_editing_a_loss_makes_new_cells():
    first = prepare_cell("loss=my_reweighted")
    edit_example("reweighted.py", "scores[0] - scores[1]", "scores[0]")
    assert prepare_cell("loss=my_reweighted").id != first.id
