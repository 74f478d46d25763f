"""Lightning's Trainer, for a process that one of the launchers has started."""

import signal
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from embscale.config.schema import Config
from embscale.training.process import get_device
from embscale.training.worker_env import WorkerEnv

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def build_trainer(
    config: Config,
    env: WorkerEnv,
    directory: Path,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Trainer:
    """Return the Trainer for `config.trainer` on the devices of `env`, which writes its files under `directory`.

    `overrides` are arguments that replace the config's.
    """
    arguments: dict[str, Any] = {
        "max_epochs": config.trainer.max_epochs,
        "log_every_n_steps": 1,  # so that every value that a model logs reaches the loggers
        "num_sanity_val_steps": 0,
        "inference_mode": False,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
    }
    arguments |= config.trainer.lightning_arguments | dict(overrides or {})
    if profiler := arguments.get("profiler"):  # a worker has no terminal for the report
        arguments["profiler"] = _PROFILERS[profiler](dirpath=directory, filename="profile")
    is_single_gpu = env.gpu is not None and env.world_size == 1
    return Trainer(
        accelerator="cpu" if env.gpu is None else "cuda",
        devices=[env.gpu] if env.gpu is not None and is_single_gpu else env.world_size // env.nodes,
        num_nodes=env.nodes,
        strategy=_build_strategy(config, env),
        plugins=[_LauncherEnvironment(env)],
        callbacks=[*callbacks, _SigtermRestorer()],
        logger=list(loggers) or False,
        default_root_dir=directory,
        use_distributed_sampler=False,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        **arguments,
    )


def restore_loop_progress(trainer: Trainer, epochs: int, steps: int, batch_count: int) -> None:
    """Resume `trainer` after `epochs` epochs and `batch_count` further batches, with `steps` as its `global_step`.

    The state has the format of the `loops` entry of Lightning's checkpoints. The epoch itself is marked as not yet
    started, so that its hooks and a plateau scheduler run as in any other.
    """
    state = trainer.fit_loop.state_dict()
    batches_per_epoch = -(-(steps * trainer.accumulate_grad_batches - batch_count) // max(epochs, 1))
    batches = state["epoch_loop.batch_progress"]
    for counters, value in (
        (state["epoch_progress"]["total"], epochs),
        (state["epoch_progress"]["current"], epochs),
        (batches["total"], epochs * batches_per_epoch + batch_count),
        (batches["current"], batch_count),
        (state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"], steps),
        (state["epoch_loop.manual_optimization.optim_step_progress"]["total"], steps),
    ):
        counters.update(dict.fromkeys(counters, value))
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = steps
    trainer.fit_loop.load_state_dict(state)
    trainer.fit_loop.epoch_loop.restarting = batch_count > 0


def _build_strategy(config: Config, env: WorkerEnv) -> Strategy:
    if env.world_size == 1:
        return _SingleDeviceStrategy(get_device(env))
    wraps_model = config.trainer.strategy == "ddp" and config.model.footprint.unfused_reason is not None
    return _LauncherDDPStrategy(get_device(env), wraps_model, has_user_code=not config.model.is_built_in)


class _SingleDeviceStrategy(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Leave the weights and the optimizer's state on the device, since the host may have less memory."""


class _LauncherDDPStrategy(DDPStrategy):
    """DDP on `device`. The fused step and sharded columns need no wrapper, as they do their own reductions."""

    def __init__(self, device: torch.device, wraps_model: bool, has_user_code: bool) -> None:
        # All ranks start from the same weights, and buffers, which may be sparse, are broadcast before each evaluation.
        super().__init__(
            init_sync=False,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=has_user_code,
        )
        self._device, self._wraps_model = device, wraps_model

    @property
    def root_device(self) -> torch.device:
        return self._device

    def setup(self, trainer: Trainer) -> None:
        """Set up for fitting only. Before a test, Lightning would broadcast the first rank's columns to all ranks."""
        if trainer.state.fn == "fit":
            super().setup(trainer)

    def configure_ddp(self) -> None:
        if self._wraps_model:
            super().configure_ddp()

    def teardown(self) -> None:
        """Unwrap the model, and leave it on the device."""
        self.model = self.lightning_module


class _LauncherEnvironment(LightningEnvironment):
    """The cluster that the launcher made. Lightning would otherwise rerun the sweep for more ranks, or query Slurm."""

    def __init__(self, env: WorkerEnv) -> None:
        super().__init__()
        self._node_rank, self._local_rank = divmod(env.rank, env.world_size // env.nodes)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank


class _SigtermRestorer(Callback):
    """Restores the process's SIGTERM handler when a loop starts.

    Lightning's handler would exit with status 0 and no checkpoint, after a broadcast amid the step's collectives.
    """

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    on_sanity_check_start = on_test_start = on_train_start
