"""Second derivatives, and forward passes that run twice."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import mxcomm
from support import assert_same, gaussian


def check_higher_derivatives(dtype, async_op):
    rank = dist.get_rank()

    def tokens(x):
        return mxcomm.all_to_all(
            x, [[1, 3], [4, 2]][rank], [[1, 4], [3, 2]][rank], codec="none", async_op=async_op
        )

    def pooled(x):
        return mxcomm.pooled_all_to_all(x, [1, 4], [8, 8], codec="none", async_op=async_op)

    for exchange in tokens, pooled:
        x = gaussian(5, 8, seed=rank, dtype=dtype).requires_grad_()
        y = exchange(x)
        derivative = (y.wait() if async_op else y).pow(4)
        for expected in 4 * x**3, 12 * x**2, 24 * x:
            (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
            torch.testing.assert_close(derivative, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("async_op", [False, True])
def test_higher_derivatives(ranks, dtype, async_op):
    ranks(2).run(check_higher_derivatives, dtype, async_op)


class OwnFunction(torch.autograd.Function):
    """How expert-parallel code often wraps its exchange."""

    @staticmethod
    def forward(ctx, x, codec):
        mxcomm.all_to_all_single(out := torch.empty_like(x), x, codec=codec)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def check_recomputation(codec, reentrant, warmup):
    mxcomm.configure(warmup=warmup)
    seen = {}

    def block(name, x):
        gathered = torch.empty(16, 64)
        mxcomm.all_gather_into_tensor(gathered, x.detach(), codec=codec)
        results = (
            mxcomm.all_to_all(x, codec=codec),
            OwnFunction.apply(x, codec),
            gathered[:8],
            torch.rand(8, 64),
        )
        seen.setdefault(name, []).append(torch.stack(results).detach())
        return torch.stack(results).square().sum()

    x = gaussian(8, 64).requires_grad_()
    sum(checkpoint(block, name, x, use_reentrant=reentrant) for name in "abc").backward()
    for first, again in seen.values():
        assert_same(again, first)
    assert not any(map(torch.equal, seen["a"][0], seen["b"][0]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("codec", "warmup"), [("mx4:8:stochastic", 0), ("mx4:8:stochastic=3", 0), ("mx4:8", 1)]
)
def test_a_checkpointed_call_is_recomputed_alike(ranks, codec, reentrant, warmup):
    ranks(2).run(check_recomputation, codec, reentrant, warmup)


def check_generator_untouched():
    before = torch.get_rng_state()
    x = gaussian(8, 64).requires_grad_()
    for context in contextlib.nullcontext(), torch.no_grad(), torch.inference_mode():
        with context:
            mxcomm.all_reduce(torch.ones(64), codec="mx4:stochastic")
    mxcomm.all_to_all(x, codec="mx4:stochastic").sum().backward()
    checkpoint(mxcomm.all_to_all, x, use_reentrant=False).sum().backward()
    assert_same(torch.get_rng_state(), before)


def test_other_calls_leave_pytorchs_generator_alone(ranks):
    ranks(2).run(check_generator_untouched)
