"""The fake GPU takes what CUDA takes, and refuses what it refuses."""

import io

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.fake_gpu import FakeGpu


def apply_fused_adam(weights, gradient, step):
    moments = [torch.zeros_like(weights)], [torch.zeros_like(weights)]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    torch._fused_adam_([weights], [gradient], *moments, [], [step], **settings, amsgrad=False, maximize=False)
    return weights


def compute_sparse_product(x):
    offsets, columns = (torch.tensor(part, dtype=torch.int32, device=x.device) for part in ([0, 1, 3], [2, 0, 3]))
    matrix = torch.sparse_csr_tensor(offsets, columns, x[0], (2, 4), check_invariants=False)
    assert matrix.layout == torch.sparse_csr
    assert matrix.device == x.device
    into = torch.addmm(x[:2], matrix, x, beta=0.5, out=x.new_empty(2, 3))
    return matrix @ x + torch.sparse.mm(matrix, x) + into + matrix.values()


class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient + torch.ones(1, device=gradient.device)


def train_linear_layer(x):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2).to(x.device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    Shifted.apply(layer(x))[:, 1:].square().sum().backward()
    optimizer.step()
    return layer.weight.detach()


def save_and_load(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True).to(x.device)


ACCEPTED = {
    "a host's scalar": lambda x: x + torch.tensor(2.0),
    "a host's indices": lambda x: x[torch.tensor([2, 0])],
    "a write through a view": lambda x: (x[1:, 1].mul_(2), x)[1],
    "a resized out": lambda x: torch.add(x, x, out=x.new_empty(0)).t_().sum(0),
    "pinned memory": lambda x: torch.ones(2).to(x.device) if x.is_cpu else torch.ones(2).pin_memory().cuda(),
    "its own generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator(x.device).manual_seed(1)),
    "fused Adam": lambda x: apply_fused_adam(x, x - 5, x.new_ones(())),
    "a sparse product": compute_sparse_product,
    "an uploaded sparse matrix": lambda x: torch.eye(4).to_sparse_csr().to(x.device).double() @ x.double(),
    "autograd": train_linear_layer,
    "saving": save_and_load,
}
REFUSED = {
    "a host's addend": (lambda x: x + torch.ones(3), "same device"),
    "adding to the host": (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
    "index_select by the host": (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
    "indexing the host": (lambda x: torch.ones(3)[x[0].long()], "same device"),
    "a host's sparse matrix": (lambda x: torch.eye(4).to_sparse_csr() @ x, "same device"),
    "a host's step count": (lambda x: apply_fused_adam(x, x - 5, torch.ones(())), "same device"),
    "strided fused Adam": (lambda x: apply_fused_adam(x[:, :2], x[:, :2], x.new_ones(())), "layout"),
    "NumPy": (np.asarray, "to numpy"),
    "another GPU": (lambda x: x.to("cuda:3"), "current device"),
    "a host's generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "an integer product": (lambda x: x.long() @ x.long().T, "not implemented"),
    "a download that is not awaited": (lambda x: x.to("cpu", non_blocking=True), "arrived"),
    "a host's collective": (lambda x: dist.all_reduce(x.cpu()), "No backend"),
    "a strided collective": (lambda x: dist.all_reduce(x[:, :2]), "contiguous"),
}


def make_table(device):
    return torch.arange(12.0, device=device).view(4, 3)


@pytest.mark.parametrize("case", ACCEPTED)
def test_it_computes_the_cpus_values(case):
    with FakeGpu() as gpu:
        result = ACCEPTED[case](make_table(gpu.device))
        assert (result.is_cuda, result.is_cpu, result.device) == (True, False, torch.device("cuda", 0))
        result = result.cpu()
    torch.testing.assert_close(result, ACCEPTED[case](make_table("cpu")), rtol=0, atol=0)


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses_what_cuda_does(case, gpu):
    act, message = REFUSED[case]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        act(make_table(gpu.device))


def test_it_counts_the_hosts_waits_and_can_forbid_them(gpu):
    x = make_table(gpu.device) + torch.ones(3).to(gpu.device, non_blocking=True)
    assert not gpu.waits
    assert (x.sum().item(), x[x > 11].tolist()) == (78, [12])
    assert gpu.waits.total() == 3
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.tensor(1, device=gpu.device)


def test_fresh_memory_holds_anything(gpu):
    assert torch.empty(3, device=gpu.device).isnan().all()


def test_without_values_it_shows_an_observer_the_shapes():
    seen = []
    with FakeGpu(values=False, observer=lambda op, args, kwargs, result: seen.append(result.shape)) as gpu:
        huge = torch.ones(2**20, 2**20, device=gpu.device)
        assert (huge @ huge[:, :3]).sum().item() == 0
    assert (2**20, 3) in seen


def test_it_leaves_no_trace():
    with FakeGpu():
        assert torch.cuda.is_available()
    assert not torch.cuda.is_available()
    assert not torch.accelerator.is_available()
    assert list(torch.utils.data.DataLoader([1])) == [1]
