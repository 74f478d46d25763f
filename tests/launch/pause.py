"""A callback that pauses a cell, so that a test can signal it at a known epoch."""

import time
from pathlib import Path

from pytorch_lightning import Callback

from embscale.training.checkpoints import PREEMPTION_EVENT


class Pause(Callback):
    def __init__(self, epochs, ignore_signal=False):
        self.epochs, self.ignore_signal = epochs, ignore_signal

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.is_last_batch and trainer.current_epoch + 1 in self.epochs:
            Path(trainer.default_root_dir, f"paused-{trainer.current_epoch + 1}-{trainer.global_rank}").touch()
            time.sleep(300) if self.ignore_signal else PREEMPTION_EVENT.wait(300)
