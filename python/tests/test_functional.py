"""The differentiable reductions."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mxcomm
from mxcomm import functional
from support import assert_same, gaussian, needs_gpu

SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def cases(x):
    """Yields a call, its arguments, and rank r's result as a function of all ranks' inputs."""
    size = dist.get_world_size()
    for op, divisor in (SUM, 1), (AVG, size):
        yield functional.all_reduce, (op,), lambda xs, r, n=divisor: sum(xs) / n
        for dim in 0, 1, -1:
            yield (
                functional.reduce_scatter,
                (op, dim),
                lambda xs, r, n=divisor, dim=dim: sum(xs).tensor_split(size, dim)[r] / n,
            )
    for dim in 0, 1, -1:
        yield functional.all_gather, (dim,), lambda xs, r, dim=dim: torch.cat(xs, dim)


def check_derivatives(shape, dtype, enabled, async_op, device="cpu"):
    """Compares with one process that adds up all ranks' losses."""
    mxcomm.configure(enabled=enabled)
    rank, size = dist.get_rank(), dist.get_world_size()
    xs = [gaussian(*shape, seed=r, dtype=dtype).to(device).mT.requires_grad_() for r in range(size)]
    for function, arguments, reference in cases(xs[rank]):
        before = xs[rank].detach().clone()
        y = function(xs[rank], *arguments, codec="none", async_op=async_op)
        actual, expected = y.wait() if async_op else y, [reference(xs, r) for r in range(size)]
        for _ in range(3):
            torch.testing.assert_close(actual, expected[rank], rtol=1e-3, atol=1e-3)
            (actual,) = torch.autograd.grad((actual + rank).sin().sum(), xs[rank], create_graph=True)
            loss = sum((each + r).sin().sum() for r, each in enumerate(expected))
            expected = torch.autograd.grad(loss, xs, create_graph=True)
        assert_same(xs[rank].detach(), before)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "enabled"),
    [
        ([3, 9, 6], torch.float32, True),
        ([3, 9, 6], torch.float32, False),
        ([3, 9, 6], torch.float64, True),
        ([3, 0, 6], torch.float32, True),
    ],
)
def test_derivatives(ranks, shape, dtype, enabled, async_op):
    ranks(3).run(check_derivatives, shape, dtype, enabled, async_op)


def check_rounding(dtype, device="cpu"):
    rank, size = dist.get_rank(), dist.get_world_size()

    def reduced(x, dim, codec):
        mxcomm.all_reduce(x := x.clone(), codec=codec)
        return x

    def gathered(x, dim, codec):
        mxcomm.all_gather_into_tensor(whole := x.new_empty(size, *x.shape), x, codec=codec)
        return torch.cat(whole.unbind(), dim)

    def scattered(x, dim, codec):
        parts = torch.stack(x.chunk(size, dim))
        mxcomm.reduce_scatter_tensor(part := torch.empty_like(parts[0]), parts, codec=codec)
        return part

    calls = [
        (lambda x, dim, **codecs: functional.all_reduce(x, **codecs), reduced, reduced),
        (functional.all_gather, gathered, scattered),
        (functional.reduce_scatter, scattered, gathered),
    ]
    pairs = [({}, "mx4:8", "mx4:16"), ({"codec": "int8:32", "backward_codec": "rot4"}, "int8:32", "rot4")]
    for (function, there, back), (codecs, first, second), dim in itertools.product(calls, pairs, [0, 1]):
        x = gaussian(2 * size, 5 * size, 40, seed=rank, dtype=dtype).to(device).requires_grad_()
        y = function(x, dim=dim, **codecs)
        y.backward(grad := gaussian(*y.shape, seed=9 + rank, dtype=dtype).to(device))
        assert_same(y.detach(), there(x.detach(), dim, first))
        assert_same(x.grad, back(grad, dim, second))
    assert mxcomm.stats()["functional.all_gather.backward"].calls == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_directions_round_as_the_plain_calls_do(ranks, dtype):
    ranks(3).run(check_rounding, dtype)


@needs_gpu
def test_on_nccl(ranks):
    ranks(2, "nccl").run(check_rounding, torch.bfloat16, "cuda")
    for enabled, async_op in itertools.product([False, True], repeat=2):
        ranks(2, "nccl").run(check_derivatives, [2, 8, 6], torch.float32, enabled, async_op, "cuda")


def check_recomputation(reentrant):
    seen = []

    def block(x):
        for function in functional.all_gather, functional.all_reduce, functional.reduce_scatter:
            x = function(x, codec="mx4:8:stochastic=3")
        seen.append(x.detach())
        return x.square().sum()

    x = gaussian(8, 64).requires_grad_()
    for _ in range(2):
        checkpoint(block, x, use_reentrant=reentrant).backward()
    assert_same(seen[0], seen[1])
    assert not torch.equal(seen[0], seen[2])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_is_recomputed_alike(ranks, reentrant):
    ranks(2).run(check_recomputation, reentrant)


def check_odd_input():
    x, rank = torch.ones(3, 8), dist.get_rank()
    with pytest.raises(ValueError, match=r"takes ReduceOp\.SUM or ReduceOp\.AVG"):
        functional.all_reduce(x, dist.ReduceOp.MAX)
    with pytest.raises(TypeError, match=r"cannot average torch\.int64"):
        functional.all_reduce(x.long(), AVG)
    with pytest.raises(ValueError, match="of size 3, does not divide among 2 ranks"):
        functional.reduce_scatter(x)
    with pytest.raises(IndexError, match="no dimension 2"):
        functional.all_gather(x, 2)
    with pytest.raises(ValueError, match="mx5"):
        functional.all_gather(x, backward_codec="mx5")
    with pytest.raises(mxcomm.MismatchError):
        functional.all_gather(x[rank:])
    assert_same(functional.all_gather(torch.tensor([[rank]]), 1), torch.tensor([[0, 1]]))
    assert_same(functional.all_reduce(torch.tensor(1.0)).detach(), torch.tensor(2.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        functional.all_reduce(x.double())
    assert "sends torch.float64 uncompressed" in str(caught[0].message)


def test_odd_input(ranks):
    ranks(2).run(check_odd_input)
