"""Small datasets, models and launches for the tests."""

import atexit
import csv
import gc
import importlib
import json
import os
import re
import struct
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from wandb.proto.wandb_internal_pb2 import Record

from embscale.config.defaults import CONFIG_DIRECTORY, load_option
from embscale.config.jobs import compose_jobs
from embscale.data.dataset import Dataset
from embscale.inspection.resolution import build_objective, resolve_model
from embscale.inspection.user_code import load_class
from embscale.launch.hydra_jobs import HydraExecutor
from embscale.launch.planning import plan_sweep
from embscale.launch.sweep import launch_sweep, prepare_study
from embscale.models.base import Context
from embscale.models.module import RecommenderModule
from embscale.runtime.csr import Pairs
from embscale.training.build import build_model
from embscale.training.fused.learner import FusedLearner
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv

# As in a worker; otherwise the garbage collection after each cell takes longer than a tiny cell.
gc.freeze()
atexit.register(gc.unfreeze)

ROOT = Path(__file__).parents[1]
BUILTIN_MODELS = sorted(path.stem for path in (CONFIG_DIRECTORY / "model").glob("*.yaml"))
"""Every built-in model, so that a new one inherits the suites."""
MODELS = [name for name in BUILTIN_MODELS if "kind" not in load_option("model", name).get("footprint", {})]
"""The block models among them."""

TINY = (
    *("dataset.tastes.users=60", "dataset.tastes.items=80", "dataset.tastes.per_user=12"),
    *("protocol.batch_size=128", "protocol.lr=0.02"),
)


def make_random_dataset(seed, n_users=30, n_items=40, density=0.2):
    rng = np.random.default_rng(seed)
    parts = np.where(rng.random((n_users, n_items)) < density, rng.choice([1, 1, 1, 2, 3], (n_users, n_items)), 0)
    parts[np.arange(n_users), rng.integers(n_items, size=n_users)] = 1
    return Dataset(n_users, n_items, *(Pairs.from_ids(*np.nonzero(parts == part), n_users) for part in (1, 2, 3)))


class SteppedLearner(FusedLearner):
    """A `FusedLearner` that a test steps by hand, with shortcuts to its results."""

    def scorer(self):
        return self.build_scorer()

    def state_dict(self):
        self.flush_updates()
        return self.model.weights.concatenate_blocks()


@cache
def compose_settings(*overrides):
    """Return the validated config of one job. Composing takes a tenth of a second, so it is cached."""
    return compose_jobs(overrides)[0].config


def make_model(name, data, *overrides, dim=5, **context):
    """Return the built-in block model `name` on `data`, by default in float64 and in blocks of two columns."""
    config = compose_settings(f"model={name}", *overrides)
    defaults = {"seed": 1, "tile": 2, "dtype": torch.float64, "objective": build_objective(config.loss)}
    return build_model(config, Context(data, dim, **defaults | context))


def make_learner(name, data, *overrides, lr=0.01, l2=0.0, **context):
    """Return `make_model`'s model under the fused step."""
    return SteppedLearner(make_model(name, data, *overrides, **context), lr, l2)


class InProcessExecutor(HydraExecutor):
    """Runs cells in this process, which avoids starting workers."""

    def __init__(self):
        super().__init__(None)

    def check_cell(self, cell):
        pass

    def iter_events(self):
        while self._waiting:
            run_cell(cell := self._waiting.pop(0), WorkerEnv(threads=1))
            yield cell.read_outcome()


def prepare_cells(study, *overrides, config_dir=None):
    """Plan a sweep into `study`, and return its cells, ready for `run_cell`."""
    prepare_study(planned := plan_sweep(compose_jobs([*overrides, f"study={study}"], config_dir), InProcessExecutor()))
    return planned.cells


def train_in_process(study, *overrides, config_dir=None):
    """Train a sweep with no pruning and no summary, and return its records."""
    cells = prepare_cells(study, *overrides, config_dir=config_dir)
    for cell in cells:
        run_cell(cell, WorkerEnv(threads=1))
    return [cell.directory.read_record() for cell in cells]


class SimulatedCrash(BaseException):
    """An interruption that no handler of a cell's failure catches."""


def interrupt_cell(cell, batch_count=None, run=lambda cell: run_cell(cell, WorkerEnv(threads=1))):
    """Call `run` on `cell`, crash it after `batch_count` batches if it gets there, and return its first step."""
    steps = []

    def count_calls(owner, name, get_step):
        def call_or_crash(self, *arguments):
            if len(steps) == batch_count:
                raise SimulatedCrash
            steps.append(get_step(self))
            return method(self, *arguments)

        method = getattr(owner, name)
        return mock.patch.object(owner, name, call_or_crash)

    with (
        count_calls(FusedLearner, "step", lambda learner: learner.steps),
        count_calls(RecommenderModule, "on_before_backward", lambda model: model.global_step),
        suppress(SimulatedCrash),
    ):
        run(cell)
    assert cell.directory.read_record().status != "failed", cell.directory.log.read_text()
    return steps[0]


def launch_in_process(study, *overrides):
    """Run a whole launch, except for the plot."""
    with mock.patch("embscale.launch.summary.write_figures"):
        return launch_sweep(compose_jobs([*overrides, f"study={study}"]), InProcessExecutor())


def check_models(arguments, config_dir=None):
    """Resolve the models of a sweep, as a launch does, and return its jobs."""
    jobs = compose_jobs(arguments, config_dir)
    for model in {job.config.model.model_dump_json(exclude={"dim"}): job.config.model for job in jobs}.values():
        resolve_model(model)
    return jobs


def write_examples(directory):
    """Write the files that the manual shows, each of which is a code block with a title."""
    for page in (ROOT / "docs").glob("*.md"):
        for name, text in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page.read_text(), re.DOTALL):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)


def unload_examples():
    """Unload the modules of the manual's examples, as if this were a new process."""
    for name in ("cosine", "blocks", "pure_svd", "reweighted", "recent", "helper"):
        sys.modules.pop(name, None)
    load_class.cache_clear()
    importlib.invalidate_caches()


def edit_example(name, old, new):
    """Replace `old` with `new` in the example file `name`, and unload the examples."""
    text = (path := Path(name)).read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    unload_examples()


def start_training(*arguments, env=None, within=(), **options):
    command = [*within, sys.executable, str(ROOT / "train.py"), *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **streams | options)


def run_training(*arguments, expect=0, **options):
    """Run train.py as a user does, and return what it printed."""
    process = start_training(*arguments, **options)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == expect, output
    assert "Traceback" not in output, output
    return output


def read_results(study):
    with (Path(study) / "results.csv").open() as file:
        return list(csv.DictReader(file))


def get_deterministic_fields(record):
    """Return the results in `record` that must not depend on timing or on interruptions."""
    history = {key: values for key, values in record.history.items() if key != "seconds"}
    return record.status, record.stop_reason, record.best_epoch, record.metrics, record.fit, record.spectrum, history


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def read_wandb_runs(study):
    """Return each offline run's records. A run's file has a 7-byte header, then a LevelDB log in blocks of 32 KiB."""
    runs = []
    for path in sorted(Path(study).glob("wandb/offline-run-*/*.wandb")):
        content, offset, payload, records = path.read_bytes(), 7, b"", []
        while offset + 7 <= len(content):
            length, kind = struct.unpack_from("<HB", content, offset + 4)
            payload, offset = payload + content[offset + 7 : offset + 7 + length], offset + 7 + length
            if kind in (1, 4):  # whole, or the last fragment
                records.append(Record.FromString(payload))
                payload = b""
            offset += padding if (padding := -offset % 32768) < 7 else 0
        runs.append(
            {
                "run": next(record.run for record in records if record.HasField("run")),
                "history": [_decode_items(record.history.item) for record in records if record.HasField("history")],
                "summary": _decode_items(item for record in records for item in record.summary.update),
                "bytes": content,
            }
        )
    return runs


def _decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
