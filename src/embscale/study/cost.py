"""Estimates of a cell's memory, time and thread count, from its shape and its model's footprint."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from embscale.config.schema import Config, Footprint
from embscale.ops import tiling
from embscale.study.record import DatasetSummary

_FLOAT_BYTES = 4
_PROCESS_BYTES = 1000 * 2**20  # Python with PyPI's torch, Lightning and the compiled kernels
CUDA_CONTEXT = 2**30
_CUDA_HOST_BYTES = 3 * 2**30


@dataclass(frozen=True)
class Workload:
    """The size of the work of training `config` on `data`."""

    config: Config
    data: DatasetSummary

    @property
    def footprint(self) -> Footprint:
        return self.config.model.footprint

    @property
    def nodes(self) -> int:
        return self.data.users + self.data.items

    @property
    def pairs(self) -> int:
        """The number of training pairs, injected ones included."""
        return self.data.train + self.config.noise.count_added_pairs(self.data.train)

    @property
    def batch_size(self) -> int:
        return self.config.protocol.get_batch_size(self.data.train)

    def estimate_memory(self, devices: int, gpu: bool) -> int:
        """Return the peak bytes on each of `devices` devices, which are GPUs if `gpu`."""
        scores = (5 if gpu else 2) * tiling.MAX_SCORES[gpu]  # a GPU sorts them by 64-bit keys
        if self.footprint.kind == "blocks":
            scores = max(scores, bool(self.footprint.contrastive) * tiling.MAX_LOGITS[gpu])
            model_bytes = _FLOAT_BYTES * self._count_block_floats(devices, gpu) + 16 * self.pairs * self.footprint.views
        else:  # with the final embeddings, and their copy in one table
            model_bytes = self.footprint.memory + 2 * _FLOAT_BYTES * self.nodes * self.config.model.dim
        return int(model_bytes + _FLOAT_BYTES * scores + (CUDA_CONTEXT if gpu else _PROCESS_BYTES + self._data_bytes))

    def estimate_host_memory(self, devices: int, gpu: bool) -> int:
        """Return the peak bytes of main memory of each device's process."""
        return _CUDA_HOST_BYTES + self._data_bytes if gpu else self.estimate_memory(devices, gpu)

    def find_min_device_count(self, capacity: float, gpu: bool) -> int | None:
        """Return the fewest devices of `capacity` bytes that hold the cell under `trainer=sharded`, or None."""
        sharded = replace(self, config=self.config.replace_values("trainer", strategy="sharded"))
        max_devices = min(self.config.model.dim, 4096) if self.footprint.kind == "blocks" else 1
        return next((n for n in range(2, max_devices + 1) if sharded.estimate_memory(n, gpu) <= capacity), None)

    @cached_property
    def step_seconds(self) -> float:
        """A rough time of a step, or of solving, on one core. It serves to compare cells."""
        model, batch, negatives = self.footprint, self._triples, self._negatives
        if model.kind != "blocks":
            return 4e-4 + model.seconds
        few_rows = tiling.should_use_sparse_rows(self.nodes, self._max_triples, False)
        few_rows = few_rows and not model.views and not model.unfused_reason
        rows = 6 * batch if few_rows else self.nodes + batch
        candidates = self._anchors if model.contrastive == "batch" else self.nodes * model.contrastive
        flops = 12 * batch * model.hidden + 3 * self._anchors * (candidates + negatives)
        flops += model.views * self._get_model_argument("layers", 2) * (25 * self.pairs + 100 * self.nodes)
        fixed = 4e-4 + batch * (model.hidden * 8e-9 + negatives * 3e-9)
        return fixed + (self.config.model.dim + 12) * (model.tables * rows * 60 + flops) / 8e10

    @property
    def epoch_seconds(self) -> float:
        """A rough time of an epoch. Solving counts as one."""
        return self.step_seconds * (1 if self.footprint.kind == "solver" else math.ceil(self.pairs / self.batch_size))

    def choose_thread_count(self, cores: int) -> int:
        """Return the cell's thread count, at most `cores`. Short steps gain little from threads, so they get one."""
        min_seconds = 2.0 if self.footprint.kind == "solver" else 0.01
        return min(2 ** max(int(math.log2(self.step_seconds / min_seconds)), 0), cores, 16)

    def _count_block_floats(self, devices: int, gpu: bool) -> float:
        """Return the peak number of floats that a block model holds on each of `devices` devices."""
        model, nodes, batch = self.footprint, self.nodes, self._triples
        shards = devices if self.config.trainer.strategy == "sharded" else 1
        columns = math.ceil(self.config.model.dim / shards)
        if model.unfused_reason:
            return self._count_unfused_floats(columns)
        tile = min(columns, tiling.choose_tile_width(nodes, columns, model, gpu))
        few_rows = tiling.should_use_sparse_rows(nodes, self._max_triples, gpu, model.views)

        state = 4 * (model.tables * nodes + 2 * model.hidden)  # weights, two moments and the best epoch's copy
        if model.contrastive == "batch":  # the ranked view, and the batch's rows in two views with their gradients
            retained = nodes + 3 * self._anchors
        elif model.contrastive:  # the candidates, one side's gradient, the anchors, and the ranked view
            temperature, sides = self._get_model_argument("temperature", 1), (self.data.users, self.data.items)
            gradient = max(n * (not tiling.should_stream_logits(n, columns, temperature, shards, gpu)) for n in sides)
            retained = nodes + gradient + self._anchors + (3 * batch if few_rows else nodes)
        elif model.views:
            retained = nodes
        else:
            retained = 3 * batch if few_rows else 0
        if self._negatives:  # the rows that a step gathers, or the normalised copy that is ranked
            retained += max(min(batch, self.data.users) + self._negatives, nodes)
        # Copies of the current block. A GPU may lack the kernels that deferred Adam needs.
        copies = (6 if gpu and model.contrastive else 3) if model.views else model.tables * (gpu or not few_rows)
        temporary = (nodes * copies + 3 * batch * model.tables) * tile + 6 * batch * self._negatives
        return (state + retained) * columns + temporary + model.hidden * self.data.items

    def _count_unfused_floats(self, columns: int) -> float:
        """Return the peak number of floats under automatic optimization, which holds all `columns` at once."""
        model, config = self.footprint, self.config
        state = 5  # weights, gradient, two moments and the best epoch's copy
        activations = 10 if model.contrastive else 4 if model.views else 1.5 if model.hidden else 1
        copies = state + activations + bool(config.protocol.l2) + (config.trainer.strategy == "ddp")
        floats = copies * model.tables * self.nodes * columns + 6 * self._triples * self._negatives
        return (2 if config.trainer.precision == "64-true" else 1) * floats + model.hidden * self.data.items

    @property
    def _max_triples(self) -> int:
        return self.batch_size * self.config.protocol.negatives

    @property
    def _triples(self) -> int:
        """The number of (user, positive, negative) triples in a step."""
        return min(self.batch_size, self.pairs) * self.config.protocol.negatives

    @property
    def _anchors(self) -> float:
        """The number of distinct users and positive items in a batch."""
        return min(2 * self.batch_size, 2 * self.pairs, 0.65 * self.nodes)

    @property
    def _negatives(self) -> int:
        """The number of negatives that a batch shares under `loss=softmax`."""
        loss = self.config.loss
        return min(loss.arguments["negatives"], self.data.items) if loss.name == "softmax" and not loss.target else 0

    @property
    def _data_bytes(self) -> int:
        return (80 + 40 * bool(self.footprint.views)) * self.pairs + 64 * self.nodes

    def _get_model_argument(self, name: str, default: float) -> float:
        return float(self.config.model.arguments.get(name, default))
