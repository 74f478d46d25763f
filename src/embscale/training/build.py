"""From a cell's settings to its model with initial weights."""

import torch

from embscale.config.schema import Config
from embscale.data.dataset import Dataset
from embscale.inspection.resolution import build_objective, resolve_model
from embscale.models.context import Context
from embscale.models.module import RecommenderModule
from embscale.ops import tiling
from embscale.ops.cuda.check import verify_kernels
from embscale.ops.group import ProcessGroup


def build_context(config: Config, data: Dataset, device: torch.device, group: ProcessGroup) -> Context:
    """Return the context of the model of `config` on `data`, which has any noise in it, for `device` in `group`.

    The fused step gets blocks of columns that suit the device. Automatic optimization gets one block, so that hooks,
    optimizers and checkpoints see whole tables.
    """
    model, protocol, strategy = config.model, config.protocol, config.trainer.strategy
    nodes, is_gpu, is_fused = data.n_users + data.n_items, device.type == "cuda", not model.footprint.unfused_reason
    columns = group if strategy == "sharded" else ProcessGroup()
    local_width = -(-model.dim // columns.size)
    triples = protocol.get_batch_size(len(data.clean_train)) * protocol.negatives
    few_rows = tiling.should_use_sparse_rows(nodes, triples, is_gpu, model.footprint.views)
    if is_gpu and is_fused:  # deferred Adam needs the kernels there, and every rank must take the same path
        few_rows &= group.is_true_everywhere(verify_kernels(device), device) and model.is_built_in
    elif not is_fused:  # a dry run may not have been able to check a user's model
        few_rows &= model.is_built_in
    return Context(
        data,
        dim=model.dim,
        seed=config.seed,
        tile=tiling.choose_tile_width(nodes, local_width, model.footprint, is_gpu) if is_fused else local_width,
        few_rows=few_rows,
        base_dim=protocol.get_base_width(model.dim),
        init_scale=protocol.init_scale,
        objective=build_objective(config.loss, config.seed),
        columns=columns,
        replicas=group if strategy == "ddp" else ProcessGroup(),
        device=device,
    )


def build_model(config: Config, context: Context) -> RecommenderModule:
    """Return the trained-model class that `config` names, with initial weights for `context`."""
    model_class, arguments = resolve_model(config.model)
    model: RecommenderModule = model_class.from_config(config, context, arguments)
    return model
