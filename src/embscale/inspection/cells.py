"""Checking cells before a sweep starts, and filling in what planning must know of their code.

torch and Lightning are imported where they are used, so that a built-in solver is inspected without them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from embscale.config.schema import Config, Footprint
from embscale.inspection.kinds import get_model_kind
from embscale.inspection.resolution import build_solver, resolve_loss, resolve_model
from embscale.ops import tiling
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.study.store import Study

_DRY_RUN_SETTINGS: Any = dict.fromkeys(("model", "loss", "optimizer", "scheduler", "logger", "callbacks"), True) | {
    "protocol": {"base_dim", "negatives"}
}


def inspect_cells(cells: Sequence[Cell]) -> list[Config]:
    """Return the config of each of `cells` with its footprint, and with the digests and defaults of users' classes.

    Raise `UserError` for the first cell that cannot be trained.
    """
    inspector = _Inspector()
    return [inspector.inspect_cell(cell) for cell in cells]


class _Inspector:
    """Inspects cells, and runs each dry run once for all widths and datasets."""

    def __init__(self) -> None:
        self._results: dict[str, Any] = {}
        self._stored_digests: dict[str, set[str | None]] = {}

    def inspect_cell(self, cell: Cell) -> Config:
        config = cell.config
        model_class, arguments = resolve_model(config.model)
        kind = get_model_kind(model_class)
        if not config.model.is_built_in:
            config = self._complete_component(config, "model", model_class, arguments)
        if config.loss.target and kind != "solver":
            loss_class, loss_arguments = resolve_loss(config.loss)
            if not config.loss.is_built_in:
                config = self._complete_component(config, "loss", loss_class, loss_arguments)
        if config.dataset.is_custom:
            from embscale.inspection.user_code import load_class

            datamodule_class = load_class(config.dataset.class_path, config.dataset.code, "dataset")
            config = self._complete_component(config, "dataset", datamodule_class, {})
        with _report_dry_run_errors(config):
            if kind == "solver":
                footprint = _get_solver_footprint(cell, config)
            else:
                footprint = self._get_trained_footprint(cell, config, model_class, kind)
        return config.replace_values("model", footprint=footprint)

    def _complete_component(self, config: Config, group: str, user_class: type, arguments: dict[str, Any]) -> Config:
        from embscale.inspection.user_code import get_loaded_code, is_json_value

        code, settings = get_loaded_code(user_class), getattr(config, group)
        if config.study not in self._stored_digests:
            records = Study.from_path(config.study).read_contents().records
            self._stored_digests[config.study] = {record.config.model.code for record in records}
        is_stored = code.bytecode_digest in (settings.code, *self._stored_digests[config.study])
        defaults = {key: value for key, value in arguments.items() if is_json_value(value)}
        digest = code.bytecode_digest if is_stored else code.digest  # cells of earlier releases keep their ids
        return config.replace_values(group, code=digest, **(settings.arguments | defaults))

    def _get_trained_footprint(self, cell: Cell, config: Config, model_class: type, kind: str | None) -> Footprint:
        from embscale.inspection import dry_run, fusion
        from embscale.inspection.compatibility import check_compatibility
        from embscale.inspection.extensions import check_extensions

        check_compatibility(config, model_class)
        self._run_once(check_extensions, config)
        reason, workload = fusion.find_unfused_reason(config, model_class), cell.workload
        if kind == "autograd":
            shape = cell.data.users, cell.data.items, workload.pairs, config.model.dim
            memory = self._run_once(dry_run.fit_memory_model, config)(*shape, min(workload.batch_size, workload.pairs))
            return Footprint(kind="autograd", memory=int(memory), seconds=memory * 1e-10, unfused_reason=reason)
        if not (config.model.is_built_in and config.loss.is_built_in):
            few_rows = tiling.should_use_sparse_rows(workload.nodes, workload.batch_size, False)
            try:
                if self._run_once(dry_run.check_blocks, config, few_rows):
                    reason = reason or "the model or the loss has parameters besides the declared weights"
            except (AttributeError, RuntimeError):  # a dry run has no Trainer, and calls no hooks
                if config.model.is_built_in or not fusion.find_lightning_usage(model_class):
                    raise
        return config.model.footprint.model_copy(update={"unfused_reason": reason})

    def _run_once(self, check: Callable[..., Any], config: Config, *arguments: Any) -> Any:
        settings = config.replace_values("model", dim=1).model_dump_json(include=_DRY_RUN_SETTINGS)
        if (key := f"{check.__name__} {arguments} {settings}") not in self._results:
            self._results[key] = check(config, *arguments)
        return self._results[key]


def _get_solver_footprint(cell: Cell, config: Config) -> Footprint:
    if config.trainer.strategy != "single":
        raise UserError(f"{config.model.name} is solved in one process: omit trainer={config.trainer.strategy}")
    solver, shape = build_solver(config.model), (cell.data.users, cell.data.items, cell.workload.pairs)
    return Footprint(kind="solver", memory=int(solver.memory(*shape)), seconds=solver.seconds(*shape))


@contextmanager
def _report_dry_run_errors(config: Config) -> Iterator[None]:
    """Convert an exception from the user's code into a `UserError` that names its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        from embscale.inspection.dry_run import format_user_error

        subject = f"model {config.model.name}" + ("" if config.loss.is_built_in else f" with loss {config.loss.name}")
        raise UserError(f"{subject} failed in a dry run on tiny data: {format_user_error(error)}") from None
