"""What a GPU would be asked to do, counted on the fake device from shapes alone.

An op is one launch (an embedding's gradient aside), and moves each of its operands once. A table that is gathered from
counts for the rows that are gathered, or once if that is less: the counts assume perfect caches, for embscale and for
plain PyTorch alike.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from embscale.ops.cuda import VERIFIED_KERNELS
from embscale.ops.init import Initializer
from tests.fake_gpu import FakeGpu

aten = torch.ops.aten
_FREE = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view, aten.lift_fresh, aten.set_}
_GATHERS = {aten.index, aten.index_select, aten.embedding, aten.gather}
_SCATTERS = {aten.index_add_, aten.scatter_add_, aten.index_put_, aten.index_fill_}
_FILLS = {aten.zeros_like, aten.new_zeros, aten.zero_, aten.fill_, aten.ones_like, aten.new_ones}
_BAGS = {aten._embedding_bag, aten._embedding_bag_forward_only}
_SORTING_LAUNCHES = 10  # to sort the indices of an embedding's gradient, find their runs, and add those up


@dataclass
class Counts:
    launches: int = 0
    waits: int = 0
    bytes: int = 0
    peak_bytes: int = 0
    """The most that tensors took at once, with those that were there before."""


class Meter:
    def __init__(self) -> None:
        self.gpu = FakeGpu(values=False, observer=self._record_op)
        self.counts, self._live, self._live_bytes = Counts(), set[int](), 0

    @contextmanager
    def enter_device(self, kernels: bool) -> Iterator[torch.device]:
        """Enter the fake GPU, with or without the Triton `kernels`, and yield its device."""
        from embscale.ops.cuda import kernels as module

        with (
            self.gpu,
            mock.patch("embscale.training.build.verify_kernels", return_value=kernels),
            mock.patch.dict(VERIFIED_KERNELS, {self.gpu.device: module} if kernels else {}, clear=True),
            mock.patch.object(module, "launch_kernel", self._record_kernel),
            mock.patch.object(Initializer, "draw_weights", _allocate_weights),
        ):
            yield self.gpu.device

    @contextmanager
    def count_ops(self) -> Iterator[Counts]:
        """Yield the counts of the ops that run inside the context."""
        waits, self.counts = self.gpu.waits.total(), Counts(peak_bytes=self._live_bytes)
        yield (counts := self.counts)
        counts.waits, self.counts = self.gpu.waits.total() - waits, Counts()

    def _record_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        kind, outputs = op.overloadpacket, _list_tensors(result)
        inputs = _list_tensors(
            (args, {key: value for key, value in kwargs.items() if key not in ("out", "grad_input")})
        )
        for storage in (output.untyped_storage() for output in outputs if output.is_meta):
            if storage._cdata not in self._live:
                self._live.add(storage._cdata)
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._release_storage, storage._cdata, storage.nbytes())
        self.counts.peak_bytes = max(self.counts.peak_bytes, self._live_bytes)
        if op.is_view or kind in _FREE:
            return
        if kind in _GATHERS:
            moved = _count_bytes(outputs[0]) + min(_count_bytes(outputs[0]), _count_bytes(inputs[0]))
        elif kind in _BAGS:
            moved = (
                _count_bytes(outputs[0])
                + _count_row_bytes(inputs[0], len(inputs[1]))
                + sum(map(_count_bytes, inputs[1:]))
            )
        elif kind in _SCATTERS:
            moved = 3 * _count_bytes(inputs[-1])
        elif kind in _FILLS or kind is aten.copy_:
            moved = (1 + (kind is aten.copy_)) * _count_bytes(outputs[0])
        elif kind is aten._fused_adam_:
            moved = 7 * sum(map(_count_bytes, args[0]))
        else:
            moved = sum(map(_count_bytes, inputs + outputs))
        self.counts.launches += _SORTING_LAUNCHES if kind is aten.embedding_dense_backward else 1
        self.counts.bytes += moved

    def _record_kernel(self, kernel: Any, rows: int, width: int, *arguments: Any, **tile: int) -> None:
        """Count a Triton kernel by the names of its arguments."""
        tensors = {name: arg for name, arg in zip(kernel.arg_names, arguments, strict=False) if isinstance(arg, Tensor)}
        written = [tensors.pop("out"), *(tensors[name] for name in ("means", "squares") if "eps" in kernel.arg_names)]
        used = dict.fromkeys(("value", "means", "squares", "base", "updated", "series"), rows) | {
            "dense": len(tensors["columns"]) if "offsets" in tensors else 0,
            "table": tensors["rows"].numel() if "rows" in tensors else rows,
            "early": 1,
        }
        read: dict[object, int] = {}
        for name, value in tensors.items():  # a table that stands twice is read once
            key = value.untyped_storage()._cdata if name in used else name
            read[key] = max(read.get(key, 0), _count_row_bytes(value, used.get(name, len(value))))
        self.counts.launches += 1
        self.counts.bytes += sum(read.values()) + sum(
            min(_count_bytes(value), 4 * rows * max(width, 2)) for value in written
        )

    def _release_storage(self, key: int, size: int) -> None:
        self._live.remove(key)
        self._live_bytes -= size


def _allocate_weights(
    init: Initializer, seed: int, name: str, width: int, columns: slice | None = None, out: Any = None
) -> Tensor:
    return torch.empty(*init.shape, len(range(width)[columns or slice(None)])) if out is None else out


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _count_bytes(tensor: Tensor) -> int:
    """Return the size of `tensor` in bytes, excluding broadcast axes."""
    return math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.element_size()


def _count_row_bytes(table: Tensor, rows: int) -> int:
    return _count_bytes(table) * min(rows, len(table)) // max(len(table), 1)
