"""The identity of cells and curves. Stored studies depend on these digests."""

import hashlib
import json
from typing import Any

from embscale.config.components import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER, ComponentConfig
from embscale.config.options import load_option
from embscale.config.schema import Config, LoggerConfig, LossConfig, ProtocolConfig
from embscale.config.trainer import DEFAULT_TRAINER
from embscale.study.record import DatasetSummary

_FIXED_TOP_K = [5, 10, 20]  # format 1 has the cut-offs in the digest, though they change no result
_SOLVER_PROTOCOL_KEYS = ("top_k", "valid_users", "refit", "dtype")


def reset_inactive_settings(config: Config, data: DatasetSummary) -> Config:
    """Return `config` with every setting that has no effect on its model and on `data` reset to its default."""
    model, protocol, footprint = config.model, config.protocol, config.model.footprint
    if footprint.kind == "solver":
        paper = load_option("protocol", "paper") | {key: getattr(protocol, key) for key in _SOLVER_PROTOCOL_KEYS}
        defaults = {"protocol": ProtocolConfig.model_validate(paper), "loss": LossConfig(name="default")}
        config = config.model_copy(
            update=defaults | {"optimizer": DEFAULT_OPTIMIZER, "scheduler": DEFAULT_SCHEDULER, "callbacks": {}}
        )
        config = config.replace_values("trainer", **DEFAULT_TRAINER.dump_identity_settings())
    if footprint.kind == "autograd":
        config = config.replace_values("protocol", l2=0.0, init_scale=1.0).replace_values("trainer", fused_step="auto")
    if config.loss.name == "softmax" and protocol.negatives > 1:
        config = config.replace_values("protocol", negatives=1)
    if protocol.wide_only and not protocol.base_dim:
        config = config.replace_values("protocol", wide_only=False)
    has_large_products = footprint.hidden or footprint.contrastive or not model.is_built_in
    if config.trainer.precision == "bfloat16" and not has_large_products:
        config = config.replace_values("trainer", precision="float32")
    if config.trainer.gradient_clip_algorithm != "norm" and not config.trainer.gradient_clip_val:
        config = config.replace_values("trainer", gradient_clip_algorithm="norm")
    if protocol.valid_users and protocol.valid_users >= min(data.users, data.valid):
        config = config.replace_values("protocol", valid_users=None)
    if protocol.plateau_patience and protocol.plateau_patience <= protocol.patience and protocol.name == "paper":
        config = config.replace_values("protocol", plateau_patience=None)
    if config.trainer.fast_dev_run:
        config = config.model_copy(update={"logger": LoggerConfig(name="none")})
        config = config.replace_values("trainer", keep_weights="none")
    return config


def compute_curve_id(config: Config, data: DatasetSummary) -> str:
    """Return a digest of `data` and of every setting in `config` that can change the result, except width and seeds.

    A new setting must not change the digest at its neutral value: make that value the field's default in the schema,
    or, for a built-in model's argument, make it false or 0. A built-in model is given every argument, so omitting
    those is unambiguous. All arguments of a user's model are in the digest.
    """
    model, dataset = config.model, config.dataset
    settings = {
        "model": [model.name, _get_class_name(model)],
        "arguments": {name: value for name, value in model.arguments.items() if model.code or value != 0},
        "data": data.source,
        **config.trainer.dump_identity_settings(exclude_defaults=True),
        "loss": {"name": config.loss.name, **config.loss.arguments},
        "protocol": config.protocol.dump_identity_settings(exclude_defaults=True)
        | {"batch_size": config.protocol.get_batch_size(data.train), "top_k": _FIXED_TOP_K},
    }
    optional_settings = {
        "noise": config.noise.ratio and config.noise.dump_identity_settings(),
        "times": (model.arguments.get("teacher") == "learned" or model.arguments.get("half_life"))
        and data.times_digest,
        "code": model.code,
        "callbacks": config.callbacks,
        "loss_class": config.loss.target and [_get_class_name(config.loss), config.loss.code],
        "datamodule": dataset.is_custom and [dataset.class_path, dataset.code, dataset.arguments],
        "optimizer": not config.optimizer.is_default and config.optimizer.dump_identity_settings(),
        "scheduler": config.scheduler.target and config.scheduler.dump_identity_settings(),
    }
    return _compute_digest(settings | {key: value for key, value in optional_settings.items() if value})


def compute_cell_id(config: Config, curve: str, data: DatasetSummary) -> str:
    """Return `MODEL-DIM-SEED-DIGEST`, where the digest covers the curve id `curve` and the split of `data`."""
    return f"{config.model.name}-{config.model.dim}-{config.seed}-{_compute_digest([curve, data.fingerprint])}"


def _get_class_name(component: ComponentConfig) -> str:
    """Return the `_target_` of `component`, without its module if it is built in, so that the class can move."""
    target = component.target or ""
    return target.rpartition(".")[2] if component.is_built_in else target


def _compute_digest(value: Any) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON, in which 1.0 is written as 1."""
    plain = json.loads(json.dumps(value), parse_float=lambda s: int(float(s)) if float(s).is_integer() else float(s))
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]
