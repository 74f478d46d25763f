"""A W&B run that sends only what is logged, and is kept offline for a later upload if sending fails."""

import json
import math
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from embscale.config.dataset import DatasetConfig
from embscale.config.schema import LoggerConfig
from embscale.runtime.files import write_text
from embscale.tracking import offline
from embscale.tracking.client import DEFAULT_PROJECT, OFFLINE_MODES, format_error, import_wandb

TIMEOUT_SECONDS = 20

_GLOBAL_STEP = "trainer/global_step"

_PRIVATE_KEYS = ("study", "dataset.path", "dataset.where", "dataset.target", "dataset.origin", "callbacks")

_PRIVACY_SETTINGS = {
    **dict.fromkeys(["disable_git", "disable_code", "label_disable", "sagemaker_disable", "silent"], True),
    **dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True),
    **dict.fromkeys(["save_code", "x_save_requirements"], False),
    "console": "off",
    "host": "",
    "program": "embscale",
}
"""The W&B settings under which it sends no console output, code, paths or details of the machine."""


class WandbRun:
    """A run that is online if the user is logged in and W&B accepts it, and otherwise offline under `study`/wandb.

    No method raises an error of W&B's, and all do nothing unless `logger` is W&B. `options` go to `wandb.init`.
    """

    def __init__(self, logger: LoggerConfig, study: Path, run_id: str, **options: Any) -> None:
        self._run: Any = None
        self._study = study
        self._journal = study / "wandb" / f"{run_id}.jsonl"
        """The rows of `log_step`, kept until the run succeeds, because a resumed offline run starts empty."""
        self._is_replayed = False
        self._last_epoch, self._last_step = 0, -1
        """How far the run had got before this attempt; `_last_epoch` also follows `log_epochs`."""
        self._defined_metrics: set[str] = set()
        if not logger.is_wandb:
            return
        with self._suppress_errors():
            offline.discard_offline_runs(study, run_id)  # this run logs their contents again
            timeouts = {
                "init_timeout": TIMEOUT_SECONDS,
                "finish_timeout": TIMEOUT_SECONDS,
                "finish_timeout_raises": True,
            }
            options |= {"project": logger.project or DEFAULT_PROJECT, "entity": logger.entity, "dir": study}
            options |= {"reinit": "create_new", "settings": _PRIVACY_SETTINGS | timeouts}
            if (mode := import_wandb().setup().settings.mode) not in OFFLINE_MODES:
                self._run, mode = self._start_online_run(run_id, options), "offline"
            if self._run and self._run.resumed:
                self._last_epoch = self._run.summary.get("epoch", 0)
                self._last_step = self._run.summary.get(_GLOBAL_STEP, -1)
            self._run = self._run or import_wandb().init(id=run_id, mode=mode, **options)

    @property
    def entity(self) -> str:
        """The user or team that owns the run. Empty unless the run is online."""
        return self._run.entity if self._run and self._run.settings.mode not in OFFLINE_MODES else ""

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`, or None if there is none."""
        return self._run

    def log_metrics(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Log `values` as one row, at W&B's `step` or else at the next."""
        if self._run:
            with self._suppress_errors():
                self._run.log(dict(values), step=step)

    def log_epochs(self, history: Mapping[str, Sequence[float]]) -> None:
        """Log the rows of `history`, as in `Record.history`, that the run does not have yet."""
        for index, values in enumerate(zip(*history.values(), strict=True)):
            row = dict(zip(history, values, strict=True))
            if (epoch := int(row.pop("epoch", index + 1))) > self._last_epoch:
                self._log_row({f"epoch/{key}": value for key, value in row.items()} | {"epoch": epoch}, "epoch")
                self._last_epoch = epoch

    def log_step(self, values: Mapping[str, float], global_step: int) -> None:
        """Log `values`, which a model or callback logged at `global_step`."""
        if self._run:
            with self._suppress_errors():
                self._replay_journal(global_step)
                self._log_row(row := {**values, _GLOBAL_STEP: global_step}, _GLOBAL_STEP)
                with self._journal.open("a") as file:
                    file.write(f"{json.dumps(row)}\n")

    def finish(self, summary: Mapping[str, Any], failed: bool = False) -> None:
        """Add `summary` to the run's summary, and end the run, as failed if `failed`."""
        if not self._run:
            return
        with self._suppress_errors():
            is_online, settings, reason = self.entity, self._run.settings, ""
            self._replay_journal(math.inf)
            if not failed:
                self._journal.unlink(missing_ok=True)
            self._run.summary.update(dict(summary))
            try:
                self._run.finish(exit_code=int(failed))
            except TimeoutError:
                reason = f"W&B did not accept a run's data within {TIMEOUT_SECONDS} seconds"
            if is_online and (reason := _read_upload_error(Path(settings.log_internal)) or reason):
                self._switch_to_offline(reason)
                directory = Path(settings.sync_dir)
                directory.rename(directory.with_name(f"offline-{directory.name}"))  # `wandb sync` skips any other

    def _log_row(self, row: Mapping[str, float], x_axis: str) -> None:
        """Log `row`, and have W&B plot its values against its key `x_axis`."""
        if self._run:
            with self._suppress_errors():
                for key in row.keys() - self._defined_metrics - {x_axis}:
                    self._run.define_metric(key, step_metric=x_axis, step_sync=False)
                    self._defined_metrics.add(key)
                self._run.log(dict(row))

    def _replay_journal(self, resumed_step: float) -> None:
        """Once, log the rows of earlier attempts before `resumed_step` that the run lacks, and drop the later ones."""
        if self._is_replayed:
            return
        self._is_replayed = True
        if self._journal.exists():
            rows = map(json.loads, self._journal.read_text().split("\n")[:-1])  # a kill can truncate the last line
            kept = [row for row in rows if row[_GLOBAL_STEP] < resumed_step]
            write_text(self._journal, "".join(f"{json.dumps(row)}\n" for row in kept))
            for row in kept:
                if row[_GLOBAL_STEP] > self._last_step:
                    self._log_row(row, _GLOBAL_STEP)

    def _start_online_run(self, run_id: str, options: dict[str, Any]) -> Any:
        """Return the run `run_id` on W&B's server, or None. A deleted run's id is unusable, so it gets a suffix."""
        if offline.is_paused(self._study):
            return None
        for suffix in ("", "-2", "-3", "-4"):
            try:
                if import_wandb().login(prompt=False, verify=False):
                    return import_wandb().init(id=run_id + suffix, resume="allow", **options)
                reason = "you are not logged in"
            except Exception as error:  # W&B's client raises many exception types
                reason = format_error(error)
            if "created and deleted" not in reason:
                break
        self._switch_to_offline(reason)
        return None

    def _switch_to_offline(self, reason: str) -> None:
        """Record `reason`, which makes new runs start offline, and stop the client."""
        offline.record_reason(self._study, reason)
        with suppress(SystemExit):  # raised if the client's service process has crashed
            import_wandb().teardown()  # this ends its retries, closes the run's log and frees its id

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            offline.record_reason(self._study, format_error(error))


def filter_public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that may be sent to W&B: none that can hold user ids, credentials or a path."""
    return {key: value for key, value in settings.items() if not _is_private(key) and os.sep not in str(value)}


def _is_private(key: str) -> bool:
    group, _, name = key.partition(".")
    is_datamodule_argument = group == "dataset" and name.partition(".")[0] not in DatasetConfig.model_fields
    return key.startswith(_PRIVATE_KEYS) or (bool(name) and is_datamodule_argument)


def _read_upload_error(log: Path) -> str:
    """Return why the client stopped uploading a run, or "". The client raises nothing and only writes to `log`."""
    with suppress(OSError, ValueError):
        for line in log.read_text().splitlines():
            if "filestream: fatal error" in line:
                return f"an upload failed: {json.loads(line)['msg'].rpartition('filestream: ')[2].splitlines()[-1]}"
    return ""
