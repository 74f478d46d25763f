"""Running one cell so that the study records how it ended, whatever happens."""

import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

import torch

from embscale.config.schema import Config, LoggerConfig
from embscale.config.section import flatten_settings
from embscale.ops.group import ProcessGroup
from embscale.runtime.errors import Diverged, UserError
from embscale.study.cell import Cell
from embscale.study.record import Record
from embscale.tracking import WandbRun, filter_public_settings
from embscale.training import process
from embscale.training.measurement import measure_cell, rescore_cell
from embscale.training.process import get_device, join_process_group
from embscale.training.worker_env import OUT_OF_MEMORY, CellRunResult, Heartbeat, WorkerEnv

_TASKS = ("finished", "busy", "rescore", "fit")
_NO_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc"  # torch on a CPU
    r"|out of memory|Failed to CUDA (host |c|m)?alloc"  # CUDA's runtime and driver, Triton and NCCL
    r"|_STATUS_(\w+_)?ALLOC(ATION)?_FAILED|insufficient resources"  # cuBLAS, cuSOLVER, cuDNN and cuSPARSE
    r"|STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)\W+when calling `cu\w+Create"  # from their first call on a full GPU
)


def import_trainer(config: Config) -> None:
    """Import Lightning, unless `config` names a solver."""
    if config.model.footprint.kind != "solver":
        import embscale.training.loop  # noqa: F401


def run_cell(cell: Cell, env: WorkerEnv, heartbeat: Callable[[Heartbeat], None] = lambda _: None) -> CellRunResult:
    """Run `cell` in this process, which `env` describes, and return how that ended. `heartbeat` gets its progress.

    After a failure, the processes of a cell that has several must exit. Raise `UnusableGpu`, and leave the cell
    unchanged, if torch cannot run a kernel on the GPU.
    """
    import_trainer(cell.config)  # first, since importing Lightning resets the level of its loggers
    process.prepare_process(env.threads, get_device(env))
    try:
        with ExitStack() as stack:
            state_bytes = env.world_size * cell.workload.estimate_memory(env.world_size, env.gpu is not None)
            group, task = join_process_group(env, state_bytes), _TASKS[0]
            if group.rank == 0:
                task = _select_task(cell) if stack.enter_context(cell.directory.acquire_lock()) else "busy"
            task = _TASKS[group.sum_(torch.tensor(_TASKS.index(task), device=get_device(env)))]
            outcome = (
                _run_task(cell, task, env, group, heartbeat)
                if task in ("rescore", "fit")
                else cast(CellRunResult, task)
            )
            if group.size > 1 and outcome != "failed":  # after a failure the other ranks may never join this call
                torch.distributed.destroy_process_group()
            return outcome
    finally:
        process.release_memory()


def _select_task(cell: Cell) -> str:
    """Return the task for the locked `cell`. One that is done and has its weights lacks only metrics."""
    if cell.is_finished(record := cell.directory.read_record()):
        return "finished"
    cell.record_status("incomplete")
    if cell.config.protocol.refit:  # its stored weights have been fitted to the validation part
        return "fit"
    return "rescore" if record and record.status == "done" and cell.directory.has_weights(record) else "fit"


def _run_task(
    cell: Cell, task: str, env: WorkerEnv, group: ProcessGroup, heartbeat: Callable[[Heartbeat], None]
) -> CellRunResult:
    directory, earlier = cell.directory, cell.directory.read_record()
    record, is_logged = cell.create_successor_record(earlier), group.rank == 0 and task == "fit"
    run = _open_run(record, cell.config.logger if is_logged else LoggerConfig(name="none"), cell.study.path)
    try:
        if earlier and task == "rescore":
            record = rescore_cell(cell, earlier, env, group)
        else:
            measure_cell(cell, record, env, group, run, heartbeat)
        if group.rank == 0:
            directory.write_record(record)
            directory.remove_temporary_files()
    except Exception as error:
        reason, message = _classify_error(error)
        with suppress(OSError):
            directory.record_failure(reason, message)
            with directory.log.open("a") as log:
                traceback.print_exc(file=log)
        run.finish({"status": "failed", "stop_reason": reason}, failed=True)
        return "failed"
    summary_fields = {"status", "stop_reason", "best_epoch", "epochs", "seconds", "peak_bytes"}
    run.finish(record.metrics | record.diagnostics | record.model_dump(include=summary_fields))
    return "trained"


def _open_run(record: Record, logger: LoggerConfig, study: Path) -> WandbRun:
    settings = filter_public_settings(dict(flatten_settings(record.config.model_dump(mode="json"))))
    names = {"dataset": record.data.name, "model": record.model, "loss": record.loss}
    return WandbRun(
        logger,
        study,
        record.run_id,
        name=record.label,
        group=f"{record.data.name[:64]} {record.model} {record.curve[:6]}",
        job_type="cell",
        config={key.replace(".", "_"): value for key, value in settings.items()} | names | {"dim": record.dim},
    )


def _classify_error(error: Exception) -> tuple[str, str]:
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, Diverged):
        return "diverged", message
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        return "out_of_memory", f"{OUT_OF_MEMORY}: {message}"
    return "error", message if isinstance(error, UserError) else f"{type(error).__name__}: {message}"
