"""An unchanged job's asynchronous calls and errors, which must be as PyTorch's own."""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import mxcomm
from mxcomm._observe import ledger
from support import needs_gpu, on_new_ranks
from test_job_dimensions import CODEC, Pass


def outcome(function):
    """Returns the shapes of a result, or the type of its error."""

    def shapes(value):
        if isinstance(value, list):
            return list(map(shapes, value))
        return tuple(value.shape) if isinstance(value, torch.Tensor) else value

    try:
        return shapes(function())
    except Exception as error:
        return type(error).__name__


def works(device):
    x, peer = torch.ones(256, 256, device=device), 1 - dist.get_rank()
    calls = {
        "all_reduce": lambda: dist.all_reduce(x.clone(), async_op=True),
        "all_gather": lambda: dist.all_gather([x.clone(), x.clone()], x, async_op=True),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(x.repeat(2, 1), x, async_op=True),
        "all_to_all_single": lambda: dist.all_to_all_single(x.clone(), x, async_op=True),
    }
    seen = {}
    for name, call in calls.items():
        work = Pass()(call)
        seen[name] = [outcome(work.wait), outcome(lambda: work.get_future().wait())]  # noqa: B023
        if device == "cpu":
            seen[name].append(work.is_completed())
    for name, splits in ("sum", [100, 100]), ("length", [256]):
        seen[name] = outcome(lambda: Pass()(dist.all_to_all_single, x.clone(), x, splits, splits))  # noqa: B023
    if device == "cpu":
        sent, received = dist.isend(x, peer), dist.irecv(x.clone())
        seen["send"] = [outcome(call) for call in (sent.wait, received.wait, received._source_rank)]
    return seen


def check_barrier():
    for barrier in [dist.barrier, dist.monitored_barrier, lambda: dist.barrier(async_op=True).wait()] * 3:
        dst = torch.zeros(4096, 1024)
        Pass()(dist.all_to_all_single, dst, torch.ones_like(dst), None, None, None, True)
        barrier()
        assert dst[0, 0] == dst[-1, -1] == 1


def check_nothing_is_kept(device):
    outputs = []
    for _ in range(20):
        group, dst = dist.new_group(), torch.empty(256, 256, device=device)
        Pass()(dist.all_to_all_single, dst, torch.ones_like(dst), None, None, group, True)
        dist.barrier(group)
        dist.destroy_process_group(group)
        outputs.append((weakref.ref(dst.untyped_storage()), len(ledger.rows)))
    deadline = time.monotonic() + 10
    while sum(output() is not None for output, _ in outputs) > 2:
        assert time.monotonic() < deadline, "dropped handles keep their tensors"
        gc.collect()
    assert outputs[0][1] == outputs[-1][1]


def check_works(device):
    init_device_mesh(device, (2,), mesh_dim_names=("tp",))
    stock = works(device)
    mxcomm.install({"tp": CODEC, "all_to_all": CODEC})
    init_device_mesh(device, (2,), mesh_dim_names=("tp",))
    ours = works(device)
    assert ours == stock, (ours, stock)
    assert {name for name, sent in mxcomm.stats().items() if sent.codec == CODEC} >= {
        f"tp.{call}" for call in ("all_reduce", "all_gather", "all_to_all")
    }
    if device == "cpu":
        check_barrier()
        check_nothing_is_kept(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_works_errors_and_barriers_are_pytorchs(device):
    on_new_ranks(2, check_works, device, backend="gloo" if device == "cpu" else "nccl")


def has_waited_for_an_unused_prefetch():
    """Recomputing the first block prefetches the second, whose backward pass is over."""
    model = Recomputed(*(nn.Linear(256, 256) for _ in range(2))).cuda()
    for module in *model, model:
        fully_shard(module, reshard_after_forward=False)
    model[0].set_modules_to_forward_prefetch([model[1]])
    model.set_requires_gradient_sync(False)
    for _ in range(3):  # The first turns also load kernels, which waits for all streams.
        loss = model(torch.ones(4, 256, device="cuda", requires_grad=True)).sum()
        gathers = model._get_fsdp_state()._comm_ctx.all_gather_stream
        with torch.cuda.stream(gathers):
            torch.cuda._sleep(400_000_000)
        loss.backward()
        torch.cuda.current_stream().synchronize()
        has_waited = gathers.query()
        torch.cuda.synchronize()
    return has_waited


class Recomputed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=True)
        return x * 2


def check_unused_prefetch():
    print("PyTorch alone has waited:", has_waited_for_an_unused_prefetch())
    mxcomm.install(observe=True)
    assert has_waited_for_an_unused_prefetch()


@needs_gpu
def test_a_backward_pass_ends_after_the_gathers_that_it_started():
    on_new_ranks(2, check_unused_prefetch, backend="nccl")
