"""The combinations of a trained model and settings that cannot work, or in which a setting would be ignored."""

from embscale.config.schema import Config
from embscale.inspection.fusion import get_user_members
from embscale.models.base import Embeddings, Recommender
from embscale.runtime.errors import UserError


def check_compatibility(config: Config, model_class: type) -> None:
    """Raise `UserError` if `model_class` cannot be trained with the trainer, loss or optimizer of `config`."""
    name, trainer, is_block_model = config.model.name, config.trainer, issubclass(model_class, Recommender)
    if trainer.strategy == "sharded" and not is_block_model:
        raise UserError(
            f"trainer=sharded gives each device some of the columns, and {name} is an embscale.Model, whose code sees "
            "whole rows: use trainer=ddp, or write it as a block model"
        )
    if trainer.strategy == "sharded" and trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "norm":
        raise UserError(
            "under trainer=sharded, trainer.gradient_clip_val would clip each device's columns by their own norm: "
            "use trainer.gradient_clip_algorithm=value or trainer=ddp"
        )
    if is_block_model and trainer.precision in ("bf16-true", "16-true"):
        raise UserError(f"{name} has no kernels for trainer.precision={trainer.precision}: use bf16-mixed")
    only_embeds = all(getattr(model_class, part, None) is getattr(Embeddings, part) for part in ("block_sums", "loss"))
    if config.loss.name == "softmax" and not config.loss.target and not only_embeds:
        raise UserError(f"{name} has a loss of its own, so it cannot take loss=softmax. bpr and lightgcn can")
    if "configure_optimizers" in get_user_members(model_class) and not _uses_base_optimizers(model_class):
        if not config.optimizer.is_default:
            raise UserError(f"{name} defines configure_optimizers, which would ignore the `optimizer` settings")
        if config.scheduler.target:
            raise UserError(f"{name} defines configure_optimizers, which would ignore the `scheduler` settings")


def _uses_base_optimizers(model_class: type) -> bool:
    code = getattr(getattr(model_class, "configure_optimizers"), "__code__", None)  # noqa: B009 (it is not typed)
    return code is None or "configure_optimizers" in code.co_names
