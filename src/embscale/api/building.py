"""`embscale.build_model`: a trained model for the user's own Trainer, with no study and no launcher."""

import torch
from omegaconf import DictConfig

from embscale.config.jobs import validate_config
from embscale.data.datamodule import InteractionDataModule
from embscale.data.noise import inject_noise
from embscale.inspection.compatibility import check_compatibility
from embscale.inspection.kinds import get_model_kind
from embscale.inspection.resolution import resolve_model
from embscale.models.module import RecommenderModule
from embscale.ops.group import ProcessGroup
from embscale.runtime.errors import UserError
from embscale.training import build


def build_model(config: DictConfig, datamodule: InteractionDataModule) -> RecommenderModule:
    """Return the model that `config` names, as a LightningModule with initial weights on the CPU.

    It takes `model`, `loss`, `optimizer`, `scheduler`, `protocol`, `noise` and `seed` from `config`, which
    `embscale.compose_config` returns. `datamodule` is prepared and set up, since the weights' shapes depend on it.
    """
    settings = validate_config(config)
    model_class = resolve_model(settings.model)[0]
    if get_model_kind(model_class) == "solver":
        raise UserError(f"{settings.model.name} is a solver, which has no training steps: use embscale.sweep")
    check_compatibility(settings, model_class)
    footprint = settings.model.footprint.model_copy(update={"unfused_reason": "the Trainer is the user's"})
    settings = settings.replace_values("model", footprint=footprint)
    datamodule.prepare_data()
    datamodule.setup("fit")
    data = inject_noise(datamodule.dataset, settings.noise, settings.seed)
    model = build.build_model(settings, build.build_context(settings, data, torch.device("cpu"), ProcessGroup()))
    datamodule.default_sampler = model.training_setup.sampler
    return model
