"""A split dataset as a LightningDataModule. Every config in `conf/dataset` instantiates one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from numpy.typing import NDArray
from omegaconf import OmegaConf
from pytorch_lightning import LightningDataModule
from torch import Tensor

from embscale.config.dataset import DEFAULT_DATAMODULE, DatasetConfig
from embscale.config.section import validate_settings
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.sampling import BatchSampler
from embscale.runtime.errors import UserError


class InteractionBatch(NamedTuple):
    """A training batch. Users and items are each numbered from 0."""

    users: Tensor
    """n users."""
    positives: Tensor
    """n items, each one of its user's training items."""
    negatives: Tensor
    """n x k items, uniform over those that the user has not trained on."""

    @classmethod
    def from_node_ids(cls, ids: NDArray[np.int32], n_users: int) -> Self:
        """Convert (2 + k) x n node numbers, in which the items follow the `n_users` users."""
        rows = ids.astype(np.int64, order="C")
        rows[1:] -= n_users
        return cls(torch.from_numpy(rows[0]), torch.from_numpy(rows[1]), torch.from_numpy(rows[2:].T))

    def to_node_ids(self, n_users: int) -> NDArray[np.int32]:
        """Return the batch as (2 + k) x n node numbers, in which the items follow the `n_users` users."""
        users, positives, negatives = (ids.numpy(force=True) for ids in self)
        return np.vstack([users, positives + n_users, negatives.T + n_users], dtype=np.int32)


class InteractionDataModule(LightningDataModule):
    """The loaders of one dataset. `settings` are the keys under `dataset` in a config.

    The seed, batch size, negatives and injected noise are those of the model that the Trainer fits.
    """

    dataset: Dataset
    """The split, once `setup` has run."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        values = {key: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for key, v in settings.items()}
        values["_target_"] = f"{type(self).__module__}.{type(self).__qualname__}"
        self.settings = validate_settings(DatasetConfig, values, "dataset")
        self.default_sampler: BatchSampler | None = None
        """The sampler for loaders that are used with no embscale model attached. `build_model` sets it."""
        self.resume_position: tuple[int, int] | None = None
        """The epoch and the batch index at which the next training loader starts."""
        self._loaded: Dataset | None = None

    def read_interactions(self) -> Any:
        """Return the interactions as a DataFrame, a SciPy matrix or a path. By default the settings name the source."""
        return None

    def prepare_data(self) -> None:
        """Download, parse and split the dataset into the cache, unless it is there."""
        if not hasattr(self, "dataset"):
            self._load_dataset()

    def setup(self, stage: str | None = None) -> None:
        """Set `self.dataset` from the cache. All stages use the same split."""
        if not hasattr(self, "dataset"):
            self.dataset = self._load_dataset()

    def train_dataloader(self) -> "TrainingLoader":
        position, self.resume_position, passes = self.resume_position, None, count()
        return TrainingLoader(
            self.sampler, lambda: self.trainer.current_epoch if self.trainer else next(passes), position
        )

    def val_dataloader(self) -> "UserLoader":
        return UserLoader(self.sampler.select_users("valid"))

    def test_dataloader(self) -> "UserLoader":
        return UserLoader(self.sampler.select_users("test"))

    @property
    def sampler(self) -> BatchSampler:
        """The sampler of the attached model, or else the default one."""
        setup = getattr(self.trainer and self.trainer.lightning_module, "training_setup", None)
        sampler: BatchSampler = setup.sampler if setup else self.default_sampler or BatchSampler(self.dataset)
        if sampler.data.stats.fingerprint != self.dataset.stats.fingerprint:
            raise UserError(
                f"the model was built for another split ({sampler.data.name}) than this DataModule's "
                f"({self.dataset.name}): pass both the same one"
            )
        return sampler

    def _load_dataset(self) -> Dataset:
        if self._loaded is None:
            source = self.settings.model_copy(update={"class_path": DEFAULT_DATAMODULE})
            self._loaded = load_dataset(source, self.read_interactions())
        return self._loaded


class TrainingLoader:
    """A resumable loader of the batches of `sampler`. Every rank gets all of each batch.

    `get_epoch` is called when a pass starts. The first pass starts at `position`, if that lies in its epoch.
    """

    def __init__(self, sampler: BatchSampler, get_epoch: Callable[[], int], position: tuple[int, int] | None) -> None:
        self._sampler, self._get_epoch = sampler, get_epoch
        self._resume_position = self._position = position

    def __len__(self) -> int:
        return self._sampler.steps_per_epoch

    def __iter__(self) -> Iterator[InteractionBatch]:
        epoch, position, self._resume_position = self._get_epoch(), self._resume_position, None
        start = position[1] if position and position[0] == epoch else 0
        for index, ids in enumerate(self._sampler.iter_batches(epoch, start), start + 1):
            self._position = epoch, index
            yield InteractionBatch.from_node_ids(ids, self._sampler.data.n_users)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the next batch, for Lightning's checkpoints."""
        return {"position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass at the position in `state`."""
        self._resume_position = self._position = state["position"]


class UserLoader:
    """A loader of the `chunks` of users that an evaluation ranks. Lightning would take a list for several loaders."""

    def __init__(self, chunks: Sequence[NDArray[np.int64]]) -> None:
        self._chunks = chunks

    def __len__(self) -> int:
        return len(self._chunks)

    def __iter__(self) -> Iterator[Tensor]:
        return map(torch.from_numpy, self._chunks)


def instantiate_datamodule(config: DatasetConfig) -> InteractionDataModule:
    """Return the DataModule that `config` names in `_target_`, before `prepare_data` and `setup`."""
    try:
        datamodule = instantiate(config.model_dump(mode="json", exclude={"code"}), _convert_="all", _recursive_=False)
    except InstantiationException as error:
        raise UserError(f"dataset._target_={config.class_path} cannot be created: {error.__cause__ or error}") from None
    if not isinstance(datamodule, InteractionDataModule):
        raise UserError(f"dataset._target_={config.class_path} is not a subclass of embscale.InteractionDataModule")
    return datamodule


def load_user_dataset(config: DatasetConfig) -> Dataset:
    """Run `prepare_data` and `setup` of the DataModule that `config` names, and return its split for a study."""
    datamodule = instantiate_datamodule(config)
    datamodule.prepare_data()
    datamodule.setup("fit")
    # A study identifies and stores a split by its cached files, so it would ignore a split that was edited in memory.
    if datamodule._loaded is None or getattr(datamodule, "dataset", None) is not datamodule._loaded:
        raise UserError(
            f"setup of {config.class_path} must call super().setup(stage) and leave self.dataset as that sets it. "
            "To supply or filter the interactions, override read_interactions"
        )
    return datamodule.dataset
