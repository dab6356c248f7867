"""The error of a gradient that accumulates does not grow with the number of micro-batches."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import mxcomm
from support import assert_same, gaussian, needs_gpu, on_new_ranks, relative_error

WIDTH = 256


def layer(device="cpu"):
    torch.manual_seed(0)
    return nn.Linear(WIDTH, WIDTH, bias=False, device=device)


def accumulate(model, micro_batches, between=lambda: None):
    """Adds to whatever gradient there is, with no `no_sync`, and returns this rank's part of the sum."""
    (weight,) = model.parameters()
    for part in range(micro_batches):
        inputs = gaussian(64, WIDTH, seed=8 * part + dist.get_rank()).to(weight.device)
        (model(inputs).square().mean() / micro_batches).backward()
        between()
    (weight,) = model.parameters()
    return (weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad).cpu().clone()


def is_alike_on_all_ranks(tensor):
    dist.all_gather_object(tensors := [None] * dist.get_world_size(), tensor)
    return all(torch.equal(tensor, other) for other in tensors)


def check_growth(stock, model, exact_many):
    """If the running sum were rounded again with each micro-batch, the error would grow with their number."""
    errors = []
    for exact, micro_batches in (stock, 2), (exact_many, 32):
        model.zero_grad()
        errors.append(relative_error(accumulate(model, micro_batches), exact))
    assert 0.01 < errors[1] < errors[0] < 0.25, errors


def references(model):
    few = accumulate(model, 2)
    model.zero_grad()
    return few, accumulate(model, 32)


def check_hook(device="cpu", **options):
    model = DistributedDataParallel(layer(device), **options)
    mxcomm.ddp.register(model)
    few, many = references(DistributedDataParallel(layer(device)))
    check_growth(few, model, many)

    # A step does not depend on the steps before it, so a resumed run has the same bits.
    resumed = DistributedDataParallel(layer(device), **options)
    mxcomm.ddp.register(resumed)
    for set_to_none in True, False:
        for each in model, resumed:
            each.zero_grad(set_to_none)
        assert_same(result := accumulate(model, 6), accumulate(resumed, 6))
        assert is_alike_on_all_ranks(result)


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}], ids=str)
def test_under_the_hook(ranks, options):
    ranks(3).run(check_hook, **options)


@needs_gpu
def test_under_the_hook_on_nccl(ranks):
    ranks(2, "nccl").run(check_hook, "cuda")


def check_meddling():
    stock, model = (DistributedDataParallel(layer()) for _ in range(2))
    mxcomm.ddp.register(model)
    meddlers = [
        lambda grad: grad.mul_(0.9),
        lambda grad: grad.zero_() if dist.get_rank() == 0 else None,
        lambda grad: grad.mul_(1 + dist.get_rank() / 10),
    ]
    for meddle in meddlers:
        for each in stock, model:
            each.zero_grad()
            accumulate(each, 5, lambda: meddle(each.module.weight.grad))  # noqa: B023
        assert relative_error(result := accumulate(model, 1), accumulate(stock, 1)) < 0.25
        assert is_alike_on_all_ranks(result)

    # An overflow on one rank reaches all, and leaves nothing behind.
    model.zero_grad()
    clean = accumulate(model, 4)
    model(torch.full([1, WIDTH], torch.inf if dist.get_rank() else 1.0)).sum().backward()
    assert not accumulate(model, 2).isfinite().any()
    model.zero_grad(set_to_none=False)
    assert_same(accumulate(model, 4), clean)


def test_a_script_may_change_its_gradients_between_micro_batches(ranks):
    ranks(2).run(check_meddling)


def wrappers():
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))

    def fsdp1(strategy, mesh=None):
        options = {"device_id": torch.device("cpu"), "device_mesh": mesh}
        return fsdp.FullyShardedDataParallel(layer(), None, fsdp.ShardingStrategy[strategy], **options)

    yield DistributedDataParallel(layer())
    yield from (fsdp1("NO_SHARD"), fsdp1("FULL_SHARD"), fsdp1("HYBRID_SHARD", square))
    yield from (fsdp.fully_shard(layer()), fsdp.fully_shard(layer(), mesh=square))


def check_job():
    warnings.simplefilter("ignore")
    stock = list(map(references, wrappers()))
    mxcomm.install(min_bytes=0)
    for (few, many), model in zip(stock, wrappers(), strict=True):
        check_growth(few, model, many)


def test_in_an_unchanged_job_under_every_wrapper():
    on_new_ranks(4, check_job)
