# mypy: ignore-errors
"""A fake CUDA device, so that a machine with no GPU runs the code's CUDA branches on real values.

    with FakeGpu() as gpu:  # or the fixture `gpu`
        on_gpu = op(tensor.to(gpu.device))

Its tensors tell Python that they are on `cuda:N`, and are wrappers on torch's spare backend to C++, so that autograd
works in a CPU build. It refuses what CUDA and NCCL refuse, and counts the host's waits. The arithmetic is the CPU's, so
it says nothing of CUDA's own kernels, and it has no streams or graphs.
"""

from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "fake GPU"

aten = torch.ops.aten
_BACKEND = torch.device("privateuseone", 0)  # which `_register_backend` names
_COPIES = {aten._to_copy, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_}
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FUSED_ADAM = {aten._fused_adam_, aten._fused_adamw_}
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._to_sparse, aten._to_sparse_csr),
}
"""The ops whose result, or its size, the host has to read."""
_SPARSE_MAKERS = {torch.sparse_csr_tensor, torch.sparse_csc_tensor, torch.sparse_coo_tensor}
_COLLECTIVES = "all_reduce", "all_gather", "all_gather_into_tensor", "broadcast"


class GpuTensor(torch.Tensor):
    """A tensor on the fake device. `host` is the ordinary tensor that holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, gpu_index):
        view = (host.stride(), host.storage_offset()) if host.layout == torch.strided else ()
        self = cls._make_wrapper_subclass(cls, host.shape, *view, dtype=host.dtype, device=_BACKEND)
        self.host, self.gpu_index = host, gpu_index
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise RuntimeError(f"{op} got a tensor of the fake GPU outside its `with` block, or in another thread")

    is_cuda = True

    @property
    def device(self):
        return torch.device("cuda", self.gpu_index)

    @property
    def layout(self):
        """To C++ every wrapper is strided."""
        return self.host.layout

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        """The host's, through which Triton's interpreter reads and writes."""
        return self.host.untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"GpuTensor({self.host!r}, gpu_index={self.gpu_index})"


class _Generator(torch.Generator):
    """A generator that remembers the device that it was made for. It draws the CPU's numbers."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.is_cuda = torch.device(device).type == "cuda"
        return self


class FakeGpu:
    """The context in which this thread has `gpu_count` CUDA devices.

    With `values=False` tensors have shapes alone, take no memory, and read as zeros. `observer` is called with
    (op, args, kwargs, result), as ordinary tensors, after each op on the device.
    """

    def __init__(self, gpu_count=8, values=True, observer=None):
        self.gpu_count, self.values, self.observer = gpu_count, values, observer
        self.current = 0
        self.used = set()
        """The GPUs that have held a tensor."""
        self.ops, self.waits = Counter(), Counter()
        """By op, the calls on the device, and those for which the host would wait."""
        self.collectives = []
        """The name, shapes and types of each, in order."""
        self._may_wait = True

    @property
    def device(self):
        return torch.device("cuda", self.current)

    def __enter__(self):
        _register_backend()
        with ExitStack() as stack:
            stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
            torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies where a mode sees it
            collectives = {name: partial(self._run_collective, name, getattr(dist, name)) for name in _COLLECTIVES}
            meet = partial(_init_gloo_group, dist.init_process_group)
            stack.enter_context(mock.patch.multiple(dist, init_process_group=meet, barrier=_run_barrier, **collectives))
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._build_cuda_functions()))
            stack.enter_context(mock.patch.object(torch, "Generator", _Generator))
            backward = partial(self._run_backward, torch.autograd._engine_run_backward)
            stack.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", backward))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_Functions(self))
            stack.enter_context(_Ops(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _build_cuda_functions(self):
        """What stands in for the functions of `torch.cuda`."""

        def set_device(device):
            self.current = device if isinstance(device, int) else torch.device(device).index

        def set_sync_debug_mode(mode):
            self._may_wait = mode not in ("error", 2)

        properties = SimpleNamespace(
            name=NAME, major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132, L2_cache_size=50 * 2**20
        )
        answers = {
            **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "set_rng_state", "set_rng_state_all")),
            **dict.fromkeys(("max_memory_reserved", "max_memory_allocated"), 1),
            "is_available": True,
            "is_current_stream_capturing": False,
            "device_count": self.gpu_count,
            "get_device_properties": properties,
            "get_device_name": properties.name,
            "get_device_capability": (properties.major, properties.minor),
            "get_rng_state": None,
            "get_rng_state_all": [],
            "mem_get_info": (properties.total_memory, properties.total_memory),
        }
        return {name: partial(lambda answer, *_, **__: answer, answer) for name, answer in answers.items()} | {
            "current_device": lambda: self.current,
            "set_device": set_device,
            "set_sync_debug_mode": set_sync_debug_mode,
            "synchronize": lambda device=None: self._record_sync("synchronize"),
            "default_generators": (torch.default_generator,) * self.gpu_count,  # so that draws are the CPU's
        }

    def _call_function(self, function, args, kwargs):
        """Call a function of torch's, with the backend's name in place of `cuda`."""
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function is torch.Tensor.pin_memory:
            return args[0].clone()
        if function is torch.Tensor.cuda:
            function, args = torch.Tensor.to, (args[0], "cuda")
        args = [self._translate_device(value) for value in args]
        kwargs = {key: self._translate_device(value) for key, value in kwargs.items() if key != "pin_memory"}
        on_gpu = kwargs["device"] == _BACKEND if kwargs.get("device") else bool(_list_gpu_tensors(args))
        if (generator := kwargs.get("generator")) and getattr(generator, "is_cuda", False) != on_gpu:
            raise RuntimeError("Expected the generator and the tensor to be on the same device")
        if function in _SPARSE_MAKERS and on_gpu:  # no single op does it
            if not _list_gpu_tensors(args):
                self._record_sync("upload")
            return self._wrap_tensor(function(*_unwrap_tensors(args), **kwargs | {"device": self._backing}))
        return function(*args, **kwargs)

    def _run_backward(self, run, *args, **kwargs):
        with _Functions(self):  # torch has left it by now, and a custom function's `backward` may name the device
            return run(*args, **kwargs)

    def _translate_device(self, value):
        if isinstance(value, str) and value.partition(":")[0] == "cuda":
            value = torch.device(value)
        if not isinstance(value, torch.device) or value.type != "cuda":
            return value
        if value.index not in (None, self.current):
            raise RuntimeError(f"{value} is used while the current device is {self.device}")
        return _BACKEND

    def _run_op(self, op, args, kwargs):
        """Run an op on the tensors that hold the values."""
        packet, gpu_tensors, target = op.overloadpacket, _list_gpu_tensors((args, kwargs)), kwargs.get("device")
        lands_on_gpu = target.type == _BACKEND.type if target else bool(gpu_tensors)
        if not gpu_tensors and not lands_on_gpu:
            return op(*args, **kwargs)
        if packet in _COPIES:
            source = args[1] if packet is aten.copy_ else args[0]
            lands_on_gpu = isinstance(args[0], GpuTensor) if packet is aten.copy_ else lands_on_gpu
            if lands_on_gpu != isinstance(source, GpuTensor):
                self._record_transfer(lands_on_gpu, kwargs.get("non_blocking") or any(args[2:]))
            if not self.values and not lands_on_gpu:
                return (
                    args[0]
                    if packet is aten.copy_
                    else torch.zeros(source.shape, dtype=kwargs.get("dtype", source.dtype))
                )
        else:
            _check_cuda_constraints(op, args, kwargs)
        if _requires_sync(op, args, kwargs):
            self._record_sync(str(packet))
            if not self.values and packet is aten._local_scalar_dense:
                return 0

        plain, options = _unwrap_tensors((args, kwargs))
        if target and lands_on_gpu:
            options["device"] = self._backing
        if packet is aten._to_copy:
            options.pop("layout", None)
        result = op(*plain, **options)
        if packet in _UNINITIALISED and lands_on_gpu:  # a GPU's fresh memory holds anything
            result.fill_(torch.nan if result.is_floating_point() else 1)
        self.ops[str(packet)] += 1
        if self.observer:
            self.observer(op, plain, options, result)
        if not lands_on_gpu:
            return result
        written = {id(tensor.host): tensor for tensor in gpu_tensors} if op._schema.is_mutable else {}
        for tensor in written.values():
            _sync_shape(tensor)
        return tree_map_only(
            torch.Tensor, lambda t: written[id(t)] if id(t) in written else self._wrap_tensor(t), result
        )

    def _record_transfer(self, is_upload, is_non_blocking):
        if not is_non_blocking:
            self._record_sync("upload" if is_upload else "download")
        elif not is_upload:
            raise RuntimeError("a non-blocking copy to the host could be read before it has arrived")

    def _record_sync(self, cause):
        if not self._may_wait:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.waits[cause] += 1

    def _wrap_tensor(self, host):
        self.used.add(self.current)
        return GpuTensor(host, self.current)

    @property
    def _backing(self):
        return torch.device("cpu" if self.values else "meta")

    def _run_collective(self, name, over_gloo, *args, **kwargs):
        tensors = _list_tensors((args, kwargs))
        if len(_list_gpu_tensors(tensors)) < len(tensors):
            raise RuntimeError(f"No backend type associated with device type cpu, in {name}")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError(f"Tensors must be contiguous, in {name}")
        self.collectives.append((name, [(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]))
        return over_gloo(*_unwrap_tensors(args), **_unwrap_tensors(kwargs))


class _Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.gpu._call_function(function, args, kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.gpu._run_op(op, args, kwargs or {})


def _check_cuda_constraints(op, args, kwargs):
    packet, tensors = op.overloadpacket, _list_tensors((args, kwargs))
    strays = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
    if packet in _INDEXING and isinstance(args[0], GpuTensor):  # the indices, and one value, may come from the host
        strays = [tensor for tensor in _list_tensors(args[2:]) if not isinstance(tensor, GpuTensor) and tensor.ndim]
    elif packet in _FUSED_ADAM:
        strays = [tensor for tensor in strays if tensor is not kwargs["lr"]]
        _check_fused_adam(*args)
    elif torch.Tag.pointwise in op.tags or packet in _FILLS or "_foreach_" in op.name():  # these take a host's scalar
        written = kwargs.get("out", args[0]) if op._schema.is_mutable else None
        strays = [tensor for tensor in strays if tensor.ndim or tensor is written]
    if strays or len({tensor.gpu_index for tensor in _list_gpu_tensors(tensors)}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if packet in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented on CUDA for {args[0].dtype}")


def _check_fused_adam(weights, gradients, means, squares, _, steps):
    """CUDA's kernel walks the four tensors as flat memory, and reads each step count as a float."""
    for four in zip(weights, gradients, means, squares, strict=True):
        strides = {tuple(step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1) for t in four}
        is_dense = torch.ops.aten.is_non_overlapping_and_dense(four[0].host)
        if len({(tensor.dtype, tensor.shape) for tensor in four}) > 1 or len(strides) > 1 or not is_dense:
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    if any(step.dtype != torch.float32 for step in steps):
        raise RuntimeError("fused Adam's step counts must be float32")


def _requires_sync(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        return any(not isinstance(index, GpuTensor) or index.dtype == torch.bool for index in _list_tensors(args[1]))
    return op.overloadpacket in _WAITING or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size"))


def _sync_shape(tensor):
    """Give a wrapper the shape that an op such as `resize_`, `t_` or one with `out=` gave its values."""
    host = tensor.host
    if host.layout == torch.strided and (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        like = GpuTensor(host, tensor.gpu_index)
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            aten.set_.source_Storage_storage_offset(
                tensor, torch.Tensor.untyped_storage(like), host.storage_offset(), host.shape, host.stride()
            )


def _init_gloo_group(init_process_group, backend, *args, device_id=None, **kwargs):
    assert backend == "nccl"
    init_process_group("gloo", *args, **kwargs)


def _run_barrier(group=None, device_ids=None):
    if device_ids not in (None, [torch.cuda.current_device()]):
        raise RuntimeError("a barrier on another rank's GPU")
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _list_gpu_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, GpuTensor)]


def _unwrap_tensors(tree):
    return tree_map_only(GpuTensor, lambda tensor: tensor.host, tree)


@cache
def _register_backend():
    """It cannot be undone, so the backend says that it is unavailable, and only autograd makes use of it."""
    module = _DummyBackendModule()
    module.is_available = lambda: False
    module.get_rng_state = module.set_rng_state = lambda *_: None  # its generator is the CPU's
    _setup_privateuseone_for_python_backend("fake", module)
