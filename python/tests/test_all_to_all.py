import datetime
import random
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist

import mxcomm
from mxcomm._links import gloo
from support import assert_same, gaussian, round_trip, route

CODECS = [
    *("none", "bf16", "fp16", "mx4:8", "mx4:16:floor", "mx4:32:ceil", "mx4:nearest", "int8:64", "int8:row"),
    *("e4m3fn", "e5m2:16", "e4m3fnuz:row", "e5m2fnuz:256", "rot4"),
]


def blockwise(matrix, dims, codec):
    return torch.cat([round_trip(block, codec) for block in matrix.split(dims, 1)], 1)


def check_pooled(batch, dims, dtype=torch.float32, gradient="plain", device="cpu", **options):
    rank = dist.get_rank()
    forward, backward = options.get("codec", "mx4:8"), options.get("backward_codec", "mx4:16")
    values, grads = (gaussian(sum(batch), sum(dims), seed=seed, dtype=dtype) for seed in (1, 2))
    if gradient == "expanded":
        grads = grads[:1].expand_as(grads)
    x = values.split(dims, 1)[rank].contiguous().to(device).requires_grad_()
    y = mxcomm.pooled_all_to_all(x, batch, dims, **options)
    if options.get("async_op"):
        y = y.wait()
    assert_same(y.detach().cpu(), blockwise(values, dims, forward).split(batch)[rank])

    grad = grads.split(batch)[rank].to(device)
    if gradient == "transposed":
        grad = grad.t().contiguous().t()
    if gradient == "columns":
        grad = torch.nn.functional.pad(grad, (3, 2), value=torch.nan)[:, 3:-2]
    y.backward(grad)
    expected = round_trip(grads.split(dims, 1)[rank], backward)
    assert_same(x.grad.cpu(), expected / len(batch) if options.get("average_gradients") else expected)


def check_splits(splits, tail, codec="mx4:8", dtype=torch.float32, device="cpu", async_op=False):
    """splits[i][j] rows go from rank i to rank j."""
    rank, ranks = dist.get_rank(), range(len(splits))

    def block(src, dst, seed=0):
        return gaussian(splits[src][dst], *tail, seed=seed + 10 * src + dst, dtype=dtype)

    send, recv = splits[rank], [row[rank] for row in splits]
    x = torch.cat([block(rank, peer) for peer in ranks]).to(device)
    expected = torch.cat([round_trip(block(peer, rank), codec) for peer in ranks])
    out = torch.full_like(expected, torch.nan, device=device)
    work = mxcomm.all_to_all_single(out, x, recv, send, async_op=async_op, codec=codec)
    assert work.wait() if async_op else work is None
    assert_same(out.cpu(), expected)

    # A rank that was routed no tokens often holds an empty tensor with no history.
    x.requires_grad_(x.numel() > 0)
    y = mxcomm.all_to_all(x, recv, send, codec=codec)
    assert_same(y.detach().cpu(), expected)
    y.backward(torch.cat([block(peer, rank, 100) for peer in ranks]).to(device))
    if x.requires_grad:
        backward = "mx4:16" if codec == "mx4:8" else codec
        assert_same(x.grad.cpu(), torch.cat([round_trip(block(rank, peer, 100), backward) for peer in ranks]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("batch", "dims"),
    [([3, 4], [12, 20]), ([3, 3], [8, 24]), ([0, 4], [12, 20]), ([3, 5], [12, 0]), ([0, 0], [64, 64])],
)
def test_pooled_shapes(ranks, batch, dims, dtype):
    ranks(2).run(check_pooled, batch, dims, dtype)


@pytest.mark.parametrize("gradient", ["transposed", "expanded", "columns"])
@pytest.mark.parametrize("async_op", [False, True])
def test_pooled_gradient_layouts(ranks, gradient, async_op):
    ranks(2).run(check_pooled, [3, 4], [12, 20], gradient=gradient, async_op=async_op, average_gradients=True)


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec(ranks, codec):
    ranks(2).run(check_pooled, [3, 4], [12, 300], codec=codec, backward_codec=codec)
    ranks(2).run(check_splits, [[1, 2], [3, 4]], [37], codec, torch.bfloat16)


@pytest.mark.parametrize("splits", [[[0, 4], [0, 0]], [[0, 0], [0, 0]], [[3, 5], [1, 2]], [[7]]])
@pytest.mark.parametrize("tail", [[], [64], [12], [3, 20], [0]])
def test_splits(ranks, splits, tail):
    ranks(len(splits)).run(check_splits, splits, tail)


def check_random_exchanges(tagged):
    draw, size = random.Random(1), dist.get_world_size()
    check_splits([[1] * size] * size, [], "none")  # The link outlives the patch, so it is made before.
    with route(not tagged, chunk=128), mock.patch.object(gloo, "ROOM", 104):
        for _ in range(25):
            codec, async_op = draw.choice(CODECS), draw.random() < 0.5
            batch = [draw.choice([0, 1, 5, 40]) for _ in range(size)]
            dims = [draw.choice([0, 1, 12, 64, 700]) for _ in range(size)]
            check_pooled(batch, dims, codec=codec, backward_codec=codec, async_op=async_op)
            tail = draw.choice([[], [9], [300]])
            splits = [[draw.choice([0, 3, 20 if tail else 1000]) for _ in range(size)] for _ in range(size)]
            check_splits(splits, tail, codec, async_op=async_op)


@pytest.mark.parametrize("tagged", [True, False], ids=["gloo", "collectives"])
def test_random_exchanges(ranks, tagged):
    ranks(3).run(check_random_exchanges, tagged)


@pytest.mark.parametrize("values", [gloo.ROOM // 4, gloo.ROOM // 4 + 1])
def test_messages_at_the_size_of_a_header(ranks, values):
    ranks(2).run(check_splits, [[1, values], [values - 1, 0]], [], "none")


def test_messages_of_several_full_chunks(ranks):
    ranks(2).run(check_pooled, [1100, 600], [1024, 1000], async_op=True)


def check_unchanged(dtype, codec):
    rank = dist.get_rank()
    whole = (gaussian(2, 6, 5).double() * 100 + 2**40 * (dtype is torch.int64)).to(dtype)
    with torch.inference_mode():
        out = torch.empty_like(whole[0])
        mxcomm.all_to_all_single(out, whole[rank], async_op=True, codec=codec).wait()
    assert torch.equal(
        out.view(torch.uint8), whole[:, 3 * rank : 3 * rank + 3].reshape(6, 5).view(torch.uint8)
    )
    pooled = mxcomm.pooled_all_to_all(whole[rank], [3, 3], [5, 5], codec=codec)
    assert torch.equal(pooled.view(torch.uint8), torch.cat([out[:3], out[3:]], 1).view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool, torch.float8_e4m3fn])
def test_integers_and_bytes_pass_unchanged(ranks, dtype):
    ranks(2).run(check_unchanged, dtype, "mx4:8")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_types_pass_with_no_codec(ranks, dtype):
    ranks(2).run(check_unchanged, dtype, "none")


def check_non_finite(codec, value):
    x = gaussian(4, 64)
    x[2, 3] = value
    y = mxcomm.all_to_all(x.requires_grad_(), codec=codec)
    assert y[:, 3].isnan().tolist() == [dist.get_rank() == 1, False] * 2
    assert y[:, 32:].isfinite().all()
    y.backward(x.detach())
    assert x.grad[:, 3].isnan().tolist() == [dist.get_rank() == 1, False] * 2


@pytest.mark.parametrize("codec", ["mx4:8", "mx4:16:stochastic", "e4m3fnuz", "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_arrive_as_nan(ranks, codec, value):
    ranks(2).run(check_non_finite, codec, value)


def check_async_start_needs_no_peer():
    rank = dist.get_rank()
    inputs = [gaussian(4, 16, seed=seed) for seed in range(3)]
    outputs = [torch.empty(4, 16) for _ in inputs]
    if rank == 1:
        dist.barrier()
    works = [mxcomm.all_to_all_single(outputs[i], inputs[i], async_op=True) for i in range(2)]
    if rank == 0:
        assert isinstance(works[0], dist.Work)
        assert not works[0].is_completed()
        with pytest.raises(TimeoutError):
            works[0].wait(datetime.timedelta(milliseconds=1))
        dist.barrier()
    mxcomm.all_to_all_single(outputs[2], inputs[2])
    assert works[1].get_future().wait()[0] is outputs[1]
    assert works[0].is_completed()
    for x, out in zip(inputs, outputs, strict=True):
        assert_same(out, round_trip(x, "mx4:8").chunk(2)[rank].repeat(2, 1))


def test_async_calls_return_at_once_and_keep_their_order(ranks):
    ranks(2).run(check_async_start_needs_no_peer)


def check_backward_overlaps():
    x, other = gaussian(4, 16).requires_grad_(), torch.ones(1, requires_grad=True)
    pending = mxcomm.all_to_all(x, async_op=True)
    between = other * 2
    # Rank 1 starts its backward only after rank 0 has gone on from starting its own.
    if dist.get_rank() == 0:
        between.register_hook(lambda grad: dist.barrier())
    loss = between.sum() + pending.wait().sum()
    if dist.get_rank() == 1:
        dist.barrier()
    loss.backward()
    assert_same(x.grad, torch.ones(4, 16))


def test_backward_overlaps_the_work_before_wait(ranks):
    ranks(2).run(check_backward_overlaps)


def check_in_place():
    x = gaussian(1600, 1024)
    expected = round_trip(x, "mx4:8")
    mxcomm.all_to_all_single(x[200:], x[:1400])
    assert_same(x[200:], expected[:1400].chunk(2)[dist.get_rank()].repeat(2, 1))


def test_output_may_overlap_the_input(ranks):
    ranks(2).run(check_in_place)


def check_subgroup():
    rank, group = dist.get_rank(), dist.new_group([0, 2])
    out = torch.zeros(2, 8)
    mxcomm.all_to_all_single(out, torch.full((2, 8), rank + 1.0), group=group)
    return out[:, 0].tolist()


def test_subgroup(ranks):
    assert ranks(3).run(check_subgroup) == [[1, 3], [0, 0], [1, 3]]


def check_results_are_ordinary_tensors():
    x = gaussian(512, 256).requires_grad_()
    first = mxcomm.all_to_all(x)
    kept, expected = first.detach()[5:], first.detach()[5:].relu()
    first.relu_().sum().backward()
    del first
    address = mxcomm.all_to_all(x * 2).data_ptr()
    assert mxcomm.all_to_all(x * 3).data_ptr() == address
    assert_same(kept, expected)


def test_a_result_can_be_changed_in_place_and_is_recycled_only_when_dead(ranks):
    ranks(2).run(check_results_are_ordinary_tensors)


def check_stochastic_draws():
    x = torch.full((2, 4096), 1.1)
    first, second = (mxcomm.all_to_all(x, codec="mx4:16:stochastic=7").detach() for _ in range(2))
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert first.mean().item() == pytest.approx(1.1, abs=0.02)


def test_seeded_draws_vary_by_call_and_rank(ranks):
    ranks(2).run(check_stochastic_draws)


def check_overlap_through_two_storages():
    memory, rank = numpy.zeros((2304, 1024), "float32"), dist.get_rank()
    x, y = torch.from_numpy(memory[:2048]), torch.from_numpy(memory[256:])
    for call, dst, src in [
        (mxcomm.all_to_all_single, y, x),
        (mxcomm.all_to_all_single, x, x),
        (mxcomm.reduce_scatter_tensor, y[512:1536], x),
        (mxcomm.all_gather_into_tensor, y, x[512:1536]),
    ]:
        x.copy_(gaussian(2048, 1024, seed=rank))
        with route(False, chunk=1 << 15):
            call(expected := torch.empty_like(dst), src.clone())
            call(dst, src)
        assert_same(dst, expected)


def test_overlap_is_found_by_address(ranks):
    ranks(2).run(check_overlap_through_two_storages)


def check_largest_float16():
    def full(value):
        return torch.full((4, 64), value, dtype=torch.float16)

    assert (mxcomm.all_to_all(full(60_000)) == 65_504).all()
    assert mxcomm.stats()["all_to_all.forward"].rel_error == pytest.approx(0.092, abs=0.001)
    mxcomm.all_reduce(mean := full(65_504), dist.ReduceOp.AVG)
    mxcomm.all_reduce(overflow := full(40_000))
    mxcomm.reduce_scatter_tensor(part := full(0)[:2], full(40_000))
    assert (mean == 65_504).all() and not overflow.isfinite().any() and not part.isfinite().any()
    # A cast stays a cast, and the statistics show it.
    mxcomm.all_to_all_single(out := full(0), full(65_504), codec="bf16")
    assert out.isinf().all() and mxcomm.stats()["all_to_all_single"].rel_error == torch.inf


def test_one_rounding_never_overflows_and_a_real_sum_does(ranks):
    ranks(2).run(check_largest_float16)
