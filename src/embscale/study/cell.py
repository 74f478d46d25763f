"""One training run that a launch requests."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from embscale.config.schema import Config, ProtocolConfig
from embscale.data.dataset import Dataset
from embscale.data.merging import merge_parts
from embscale.data.noise import inject_noise
from embscale.runtime.errors import UserError
from embscale.study.cost import Workload
from embscale.study.directory import CellDirectory
from embscale.study.identity import compute_cell_id, compute_curve_id, reset_inactive_settings
from embscale.study.record import DatasetSummary, Record, Status
from embscale.study.store import Study


@dataclass(frozen=True)
class Cell:
    """A config on a dataset, with its cell id, its curve id and the overrides that requested it."""

    id: str
    curve: str
    config: Config
    data: DatasetSummary
    overrides: tuple[str, ...]
    needs_weights: bool = False
    """Whether the cell is unfinished without its weights, even under `trainer.keep_weights=best`."""

    @classmethod
    def from_config(cls, config: Config, data: DatasetSummary, overrides: tuple[str, ...] = ()) -> Self:
        """Return the cell that trains `config` on `data`, with its inactive settings reset."""
        config = reset_inactive_settings(config, data)
        curve = compute_curve_id(config, data)
        return cls(compute_cell_id(config, curve, data), curve, config, data, overrides)

    @classmethod
    def from_record(cls, record: Record, launch: Config, overrides: tuple[str, ...]) -> Self:
        """Return the cell of `record`, with the study, devices and cut-offs of the config `launch`.

        It keeps the record's logger unless `overrides` name one.
        """
        trainer = launch.trainer.model_copy(update=record.config.trainer.dump_identity_settings())
        logger = launch.logger if any(text.startswith("logger") for text in overrides) else record.config.logger
        config = record.config.model_copy(update={"trainer": trainer, "logger": logger, "study": launch.study})
        protocol = ProtocolConfig.model_validate(dict(config.protocol) | {"top_k": launch.protocol.top_k})
        config = config.model_copy(update={"protocol": protocol})
        return cls(record.id, record.curve, config, record.data, overrides, needs_weights=True)

    @cached_property
    def study(self) -> Study:
        return Study(Path(self.config.study))

    @cached_property
    def directory(self) -> CellDirectory:
        return self.study.get_cell_directory(self.id)

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.config, self.data)

    def is_finished(self, record: Record | None) -> bool:
        """Return whether the stored `record` is done, with every requested cut-off and any required weights."""
        if not record or record.status != "done":
            return False
        keep = self.config.trainer.keep_weights
        requires_weights = keep == "all" or (self.needs_weights and keep != "none")
        has_metrics = {*self.config.protocol.top_k} <= {*record.config.protocol.top_k}
        return has_metrics and (not requires_weights or self.directory.has_weights(record))

    def create_record(self) -> Record:
        """Return a record of the cell without results."""
        return Record(id=self.id, curve=self.curve, config=self.config, overrides=list(self.overrides), data=self.data)

    def create_successor_record(self, earlier: Record | None) -> Record:
        """Return a record without results that keeps the W&B run id of `earlier`.

        If `earlier` is done, its cut-offs and its `keep_weights=all` are kept too.
        """
        record = self.create_record()
        if earlier:
            record.run_id, record.trained_at = earlier.run_id, earlier.trained_at
        if earlier and earlier.status == "done":
            record.config = record.config.add_cutoffs(earlier.config.protocol.top_k)
            if earlier.config.trainer.keep_weights == "all":
                record.config = record.config.replace_values("trainer", keep_weights="all")
        return record

    def record_status(self, status: Status, **fields: Any) -> None:
        """Write `status` and the record's `fields`. If the cell is done already, only its `message` changes."""
        earlier = self.directory.read_record()
        if not earlier or earlier.status != "done":
            progress = earlier.model_dump(include={"epochs", "best_epoch", "history", "seconds"}) if earlier else {}
            self.directory.write_record(
                self.create_successor_record(earlier).model_copy(update=progress | {"status": status, **fields})
            )
        elif earlier.message != fields.get("message"):
            self.directory.write_record(earlier.model_copy(update={"message": fields.get("message")}))

    def read_outcome(self) -> Record:
        """Return the record after an attempt. A done cell that still lacks metrics or weights is returned as failed."""
        record = self.directory.read_record() or self.create_record()
        if record.status == "done" and not self.is_finished(record):
            message = f"it keeps its results, but could not be run again: {record.message or 'its job ended early'}"
            return record.model_copy(update={"status": "failed", "message": message})
        return record


def load_tested_dataset(study: Study, record: Record) -> Dataset:
    """Return the data of `study` that the stored weights of `record` are fitted to, with any injected noise."""
    data, config = study.load_dataset(record.data.fingerprint), record.config
    return inject_noise(merge_parts(data, False) if config.protocol.refit else data, config.noise, config.seed)


def make_missing_weights_error(study: Study, record: Record) -> UserError:
    """Return the error for a `record` whose weights `study` lacks, with the command that retrains them."""
    cause = "are corrupt" if study.get_cell_directory(record.id).weights.exists() else "are not in the study"
    return UserError(
        f"the weights of {record.label} {cause}. To train them again:\n  {format_retrain_command(study, record)}"
    )


def format_retrain_command(study: Study, record: Record) -> str:
    """Return the command that retrains `record` from the copy of its data in `study`, and keeps the weights."""
    from embscale.config.arguments import quote_value  # imports Hydra, which serving does not need

    path, trainer = str(study.path), record.config.trainer
    arguments = [f"study={quote_value(path) if ',' in path else path}", f"cell={record.id}", "trainer.keep_weights=all"]
    if trainer.strategy == "sharded":  # it may not fit one device
        arguments += ["trainer=sharded", f"trainer.devices={trainer.devices}"]
    return shlex.join(["embscale", "train", *arguments])
