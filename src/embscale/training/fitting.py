"""`fit_model`, which fits any kind of model for a sweep, a search's cells or a refit.

torch is imported where it is used, so that a built-in solver is fitted and loaded without it.
"""

import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np

from embscale.data.dataset import Dataset
from embscale.inspection.resolution import build_builtin_solver, build_solver
from embscale.models.vectors import check_vector_shapes
from embscale.solvers.base import Problem, fit_solver
from embscale.solvers.cache import CachedSolver
from embscale.study.cell import Cell, load_tested_dataset, make_missing_weights_error
from embscale.study.directory import VECTORS
from embscale.study.record import Record
from embscale.study.store import Study
from embscale.training.fitted import FittedModel, FittedVectors
from embscale.training.plans import FixedEpochs, StudyRun
from embscale.training.worker_env import WorkerEnv


def fit_model(cell: Cell, data: Dataset, env: WorkerEnv, plan: FixedEpochs | StudyRun) -> FittedModel:
    """Fit the model of the inspected `cell` to `data`, which has any noise in it, on the threads and device of `env`.

    `plan` says how long a trained model trains. A solver has no epochs, and under a `StudyRun` it reuses the results
    in the study's cache.
    """
    config = cell.config
    if config.model.footprint.kind != "solver":
        from embscale.training import loop

        if isinstance(plan, FixedEpochs):
            return loop.train_fixed_epochs(cell, data, env, plan)
        return loop.train_with_validation(cell, data, env, plan)
    solver, is_final = build_solver(config.model), isinstance(plan, FixedEpochs)
    with tempfile.TemporaryDirectory() if is_final else cell.study.open_cache_directory() as cache_directory:
        problem = Problem.from_dataset(data, config.seed, env.threads, Path(cache_directory))
        fit = partial(fit_solver, solver, problem)
        is_shared = not is_final and (config.protocol.refit or config.protocol.dtype)  # by cells of other types
        if is_shared and isinstance(solver, CachedSolver):
            users, items = solver.get_cache_entry(problem).get_or_compute(fit)
        else:
            users, items = fit()
        check_vector_shapes(users.shape, items.shape, data, f"fit of model {config.model.name}")
        fold_in = solver.fold_in(problem, items) if is_final else None  # it reuses results in the temporary cache
    return FittedVectors((users, items), lambda: fold_in)


def load_fitted_model(study: Study, record: Record, threads: int = 1) -> FittedModel:
    """Return the tested fit of the finished cell `record` of `study`, before any rounding to `record.dtype`.

    A solver's fold-in is built on `threads`.
    """
    directory = study.get_cell_directory(record.id)
    if record.config.model.footprint.kind == "blocks" and not (directory.weights / VECTORS).exists():
        from embscale.training.weights import TrainedModel, load_model

        model = load_model(study, record)
        return TrainedModel(model, model.context, model.scorer())
    if not directory.has_weights(record):
        raise make_missing_weights_error(study, record)
    with np.load(directory.weights / VECTORS) as arrays:
        users, items = arrays["users"], arrays["items"]
    if not (solver := build_builtin_solver(record.config.model)):
        return FittedVectors((users, items))
    problem = deepcopy(Problem.from_dataset(load_tested_dataset(study, record), record.seed, threads))  # unmaps files
    return FittedVectors((users, items), lambda: solver.fold_in(problem, items))
