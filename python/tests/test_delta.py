"""Gathers and broadcasts under the codec delta. A string of hosts has a letter for each rank: its domain."""

import contextlib
import ctypes
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm
from mxcomm._core import changes
from mxcomm._core.group import member
from mxcomm._core.kind import Collective
from mxcomm._links import gloo, varying
from mxcomm._native.plan import ALL_GATHER
from mxcomm._ops import buffers
from mxcomm._ops.changes import call_for
from support import Ranks, assert_same, gaussian, needs_gpu, route
from test_inner_groups import Spy, link_of
from test_levels import state

TILE = 8192
ROUTES = {
    "default": contextlib.nullcontext,
    "gloo": lambda: route(collectives=False, chunk=40_000),
    "collectives": lambda: route(collectives=True, chunk=40_000),
}


def weights(count, step, dtype=torch.bfloat16, rate=1e-4, seed=0):
    """Each step moves them about as far as AdamW does at this rate."""
    return (0.028 * gaussian(count, seed=seed) + step * rate / 4 * gaussian(count, seed=seed + 1000)).to(
        dtype
    )


def any_bits(count, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)


def assert_same_bits(actual, expected):
    assert actual.dtype is expected.dtype
    assert torch.equal(actual.cpu().flatten().view(torch.int16), expected.flatten().view(torch.int16))


def gather(whole, device="cpu", in_place=False, async_op=False):
    """Returns what this rank has sent for it."""
    mxcomm.stats(reset=True)
    result = torch.zeros_like(whole, device=device)
    shard = whole.view(dist.get_world_size(), -1)[dist.get_rank()].to(device) if len(whole) else result
    if in_place and len(whole):
        shard = result.view(dist.get_world_size(), -1)[dist.get_rank()].copy_(shard)
    if work := mxcomm.all_gather_into_tensor(result, shard, async_op=async_op, codec=" Delta"):
        work.wait()
    assert_same_bits(result, whole)
    return mxcomm.stats()["all_gather_into_tensor"]


def broadcast(whole, root, device="cpu", async_op=False):
    mxcomm.stats(reset=True)
    result = (whole if dist.get_rank() == root else torch.zeros_like(whole)).to(device, copy=True)
    if work := mxcomm.broadcast(result, root, async_op=async_op):
        work.wait()
    assert_same_bits(result, whole)
    return mxcomm.stats()["broadcast"]


def check_every_bit(hosts, way, device="cpu"):
    state(hosts)
    ranks, last = len(hosts), len(hosts) - 1
    with ROUTES[way]():
        for dtype, count in (
            (torch.bfloat16, 5 * TILE + 3),
            (torch.float16, 1001),
            (torch.float32, 2 * TILE + 1),
        ):
            for step in 0, 1, 1, 2:
                gather(weights(ranks * count, step, dtype), device, in_place=step == 1, async_op=step == 2)
                broadcast(weights(count, step, dtype), last, device, async_op=step == 2)
            # One rank's shard changes altogether, and the others' hardly.
            mixed = torch.cat([any_bits(count, dtype, 1), weights(ranks * count, 2, dtype)[count:]])
            gather(mixed, device)
            broadcast(any_bits(count, dtype, 2), 0, device)
        for count in 0, 1:
            gather(weights(ranks * count, 0), device)
            broadcast(weights(count, 0), last, device)


@pytest.mark.parametrize("way", ROUTES)
@pytest.mark.parametrize("hosts", ["aa", "ab", "aab", "aabb", "abab", "abbb"])
def test_every_bit_arrives(ranks, hosts, way):
    ranks(len(hosts)).run(check_every_bit, hosts, way)


def bits_a_value(sent, values):
    return 8 * sent.between_bytes / values


def check_bytes(hosts, way, device="cpu", count=1 << 18):
    """A rank's shard crosses to the one other host once."""
    state(hosts)
    whole = len(hosts) * count
    with ROUTES[way]():
        for layer in range(3):  # Tensors of one size find their own bases.
            assert 16 < bits_a_value(gather(weights(whole, 0, seed=layer), device), count) < 16.32
        for layer in 2, 0, 1:
            sent = gather(weights(whole, 1, seed=layer), device)
            assert 1 < bits_a_value(sent, count) < 2.1
            assert (sent.codec, sent.uncached_bytes, sent.rel_error) == ("delta", 0, None)
        assert 0 < bits_a_value(gather(weights(whole, 1), device), count) < 0.02
        small = [gather(weights(len(hosts) * 1000, 0), device) for _ in range(2)][1]
        assert small.uncached_bytes == 2000
        sent = [broadcast(weights(count, step, rate=1e-6), 1, device) for step in range(2)][1]
        if dist.get_rank() == 1:
            assert 80 < sent.stock_between_bytes / sent.between_bytes < 16 / 0.1


@pytest.mark.parametrize("hosts, way", [("ab", "default"), ("aabb", "default"), ("aabb", "collectives")])
def test_only_changes_cross_between_hosts(ranks, hosts, way):
    ranks(len(hosts)).run(check_bytes, hosts, way)


def bases_now():
    return sum(budget.used() for budget in changes.budgets.values())


def check_memory_in_two_levels():
    state("aabb")
    before, whole = bases_now(), weights(64 * TILE, 0)
    gather(whole)
    assert bases_now() - before == whole.nbytes // 2
    member(None).end(aborted=False)
    assert bases_now() == 0


def check_a_small_cache(device="cpu", cache_device="cpu"):
    """Rank 1 has room for two and a half of four tensors. It is one of two ranks on the host."""
    state("ab")
    count = 2 * 16 * TILE
    limit = 2 * int(2.5 * 2 * count) if dist.get_rank() == 1 else "1GiB"
    mxcomm.configure(cache=limit, cache_device=cache_device)
    for step in range(10):
        sent = [gather(weights(count, step, seed=layer), device) for layer in range(4)]
        assert [each.uncached_bytes for each in sent] == [0, 0, count // 2, count]
    bits = sum(bits_a_value(each, count // 2) for each in sent)
    assert 1.5 * 16 < bits < 1.5 * 16.32 + 2.5 * 2.1
    assert (
        changes.budgets[torch.empty(0, device=cache_device).device, mxcomm.configure().cache].used()
        == 5 * count
    )

    # Once those are dead, another model gets their room.
    for step in range(20):
        sent = gather(weights(count, step, seed=9), device)
    assert sent.uncached_bytes == 0 and bits_a_value(sent, count // 2) < 2.1
    mxcomm.configure(cache=0)
    assert [gather(weights(count, 0), device).uncached_bytes for _ in range(2)] == [count] * 2


def test_a_cache_that_is_too_small_helps_in_proportion(ranks):
    ranks(2).run(check_a_small_cache)


def check_refusals(way, device="cpu"):
    state("ab")
    rank, count = dist.get_rank(), 8 * TILE
    values, shard = (torch.ones(n, dtype=torch.bfloat16, device=device) for n in (2 * count, count))
    with ROUTES[way]():
        gather(weights(2 * count, 0), device)
        broadcast(weights(2 * count, 0), 0, device)
        for words, call in [
            (
                "values is",
                lambda: mxcomm.all_gather_into_tensor(values[2 * rank :], shard[rank:], codec="delta"),
            ),
            ("codec is", lambda: mxcomm.all_gather_into_tensor(values, shard, codec=["delta", "mx4"][rank])),
            ("root is 0 on rank 0 and 1 on rank 1", lambda: mxcomm.broadcast(values, rank)),
            # A tensor that is too small for a base makes no poll.
            ("disagree", lambda: mxcomm.broadcast(values[: 100 + rank], 0)),
            ("disagree", lambda: mxcomm.broadcast(values[:100], rank)),
            ("disagree", lambda: mxcomm.broadcast(values[: 100 if rank else None], 0)),
            ("dtype of values", lambda: mxcomm.broadcast(values.half() if rank else values, 0)),
        ]:
            if device != "cpu" and words == "codec is":  # A known kind's check would fail on the GPU.
                continue
            with pytest.raises(mxcomm.MismatchError, match=words):
                call()
        assert values.eq(1).all()
        assert bits_a_value(gather(weights(2 * count, 0), device), count) < 0.02
        assert bits_a_value(broadcast(weights(2 * count, 0), 0, device), 2 * count) < 0.02


@pytest.mark.parametrize("way", ROUTES)
def test_a_refused_call_leaves_the_bases_as_they_were(ranks, way):
    ranks(2).run(check_refusals, way)


def check_arguments():
    values, rank = weights(2 * TILE, 0), dist.get_rank()
    for call in [
        lambda: mxcomm.all_reduce(values, codec="delta"),
        lambda: mxcomm.reduce_scatter_tensor(values[:TILE].clone(), values, codec="delta"),
        lambda: mxcomm.all_to_all_single(values.clone(), values, codec="delta"),
        lambda: mxcomm.functional.all_reduce(values, codec="delta"),
        lambda: mxcomm.encode(values, "delta"),
        lambda: mxcomm.install({"gradients": "delta"}),
        lambda: mxcomm.install({"weights": "delta:8"}),
    ]:
        with pytest.raises(ValueError, match=r"delta .* only an all-gather or a broadcast"):
            call()
    for words, call in [
        ("a broadcast is exact", lambda: mxcomm.broadcast(values, 0, codec="mx4")),
        ("broadcasts are exact", lambda: mxcomm.install({"broadcasts": "int8:128"})),
        ("root 2 is not in the group", lambda: mxcomm.broadcast(values, 2)),
        ("either src or group_src", lambda: mxcomm.broadcast(values)),
        ("cache takes a size", lambda: mxcomm.configure(cache="1,5GB")),
        ("'cpu' or 'cuda'", lambda: mxcomm.install(cache_device="disk")),
    ]:
        with pytest.raises(ValueError, match=words):
            call()

    mxcomm.broadcast(counts := torch.arange(5) + rank, group_src=1)
    assert_same(counts, torch.arange(5) + 1)
    mxcomm.broadcast(columns := (values.view(128, -1) + rank).T, 0)
    assert_same(columns, values.view(128, -1).T)

    shard = values.chunk(2)[rank].clone().requires_grad_()
    whole = mxcomm.functional.all_gather(shard, codec="delta")
    whole.backward(values)
    assert_same([whole.detach(), shard.grad], [values, 2 * shard.detach()])

    mxcomm.configure(enabled=False)
    mxcomm.stats(reset=True)
    mxcomm.broadcast(late := values + rank, 0)
    assert_same(late, values)
    assert not mxcomm.stats()


def test_delta_is_refused_where_it_has_no_meaning_and_takes_pytorchs_arguments(ranks):
    ranks(2).run(check_arguments)


def with_key(key, whole, device):
    what = Collective("gather", ALL_GATHER, "delta")
    result, shard = torch.zeros_like(whole, device=device), whole.chunk(2)[dist.get_rank()].to(device)
    call_for(member(None), what, result, shard)(result, shard, False, key=key)


def with_other_bases(way, device="cpu"):
    """Rank 0 takes one tensor for another, so the bases differ at the two ends."""
    with ROUTES[way]():
        for key in 1, 2:
            with_key(key, weights(4 * TILE, 0, seed=key), device)
        with pytest.raises(
            RuntimeError, match=f"what rank {1 - dist.get_rank()} sent does not decode"
        ) as error:
            with_key(2 - dist.get_rank(), weights(4 * TILE, 1, seed=2 - dist.get_rank()), device)
        with pytest.raises(RuntimeError, match="an earlier exchange"):
            mxcomm.broadcast(weights(TILE, 0).to(device), 0)
    return str(error.value)


def with_a_key_that_one_rank_knows():
    with ROUTES["gloo"]():
        for _ in range(3):
            with_key(1, weights(4 * TILE, 0), "cpu")
        with pytest.raises(mxcomm.MismatchError):
            with_key(1 + dist.get_rank(), weights(4 * TILE, 0), "cpu")


def test_ranks_that_gather_different_tensors_of_one_size_get_an_error_and_do_not_hang(ranks):
    ranks(2).run(on_a_new_group, with_a_key_that_one_rank_knows)


def with_a_damaged_length(way, length, device="cpu"):
    start_on_gloo, start_on_backend = gloo._Transfer.start, varying.start

    def on_gloo(transfer, step):
        ctypes.c_int32.from_address(
            transfer.workspace() + transfer.steps[step][2].outgoing.start
        ).value = length
        start_on_gloo(transfer, step)

    def on_backend(backend, abilities, workspace, round, *rest):
        workspace[round.outgoing][:4].view(torch.int32).fill_(length)
        return start_on_backend(backend, abilities, workspace, round, *rest)

    def damaging(transfer, step):
        (on_gloo if transfer.steps[step][2].varies else start_on_gloo)(transfer, step)

    with ROUTES[way]():
        gather(weights(2 * TILE, 0), device)
        if dist.get_rank() == 1:
            with (
                mock.patch.object(gloo._Transfer, "start", damaging),
                mock.patch.object(varying, "start", on_backend),
            ):
                return gather(weights(2 * TILE, 1), device).codec
        with pytest.raises(RuntimeError, match="what rank 1 sent does not decode: its lengths are damaged"):
            gather(weights(2 * TILE, 1), device)
        time.sleep(0.1)


def on_a_new_group(function, *args):
    """A failure ends its group, so the default one is another for the while."""
    group, world = dist.new_group(), dist.distributed_c10d._world
    with mock.patch.object(type(world), "default_pg", group):
        return function(*args)


@pytest.mark.parametrize("way", ROUTES)
def test_a_base_that_differs_is_an_error_that_names_the_rank(ranks, way):
    errors = ranks(2).run(on_a_new_group, with_other_bases, way)
    assert all(re.search("the base differs|lengths are damaged", error) for error in errors)


@pytest.mark.parametrize("length", [0, 24, 1 << 30, -1])
@pytest.mark.parametrize("way", ["gloo", "collectives"])
def test_a_damaged_length_is_an_error_that_names_the_rank(ranks, way, length):
    ranks(2).run(on_a_new_group, with_a_damaged_length, way, length)


def count_calls(again, hosts="aabb", chunk=1 << 20):
    from mxcomm._compat import groups, nccl

    state(hosts)
    calls, what = [], buffers.declared("gather", ALL_GATHER, "delta", 1.0)
    with route(collectives=True, chunk=chunk):
        link, connect = link_of(None, "cpu"), nccl.connect
        link.backend = Spy(groups.backend_for_calls(dist.group.WORLD, link.device), "parent", calls)
        with mock.patch.object(
            nccl, "connect", lambda *args: Spy(connect(*args), args[-1].split()[1], calls)
        ):
            for step in *range(3), *[2] * again:
                calls.clear()
                whole = weights(16 * TILE, step)
                result, shard = torch.empty_like(whole), whole.chunk(4)[dist.get_rank()]
                call_for(member(None), what, result, shard)(result, shard, False, key=1)
                assert_same_bits(result, whole)
    return [call for call in calls if not call.endswith("rank")]


def test_a_frameworks_gather_makes_three_calls_and_a_domain_holds_the_model_once(ranks):
    assert ranks(4).run(count_calls, False) == [["rail allgather", "rail allgather", "domain allgather"]] * 4
    assert ranks(4).run(count_calls, True) == [["rail allgather", "domain allgather"]] * 4
    ranks(4).run(check_memory_in_two_levels)


def test_a_long_gather_learns_its_lengths_in_batches_and_fills_each_hosts_part_in_place(ranks):
    def calls(again, hosts):  # Each shard has four chunks.
        return [
            call.removesuffix(" allgather") for call in ranks(4).run(count_calls, again, hosts, 20_000)[0]
        ]

    assert calls(False, "abcd") == ["parent"] * (2 + 4)
    assert calls(True, "abcd") == ["parent"] * 2
    assert calls(True, "aabb") == ["rail"] * 4 + ["domain"] * 2
    # A host's shards do not lie side by side, so each chunk is packed.
    assert sorted(calls(True, "abab")) == ["domain"] * 4 + ["rail"] * 2


def test_on_the_fake_group_each_peer_seems_to_send_this_ranks_shard():
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    try:
        with route(collectives=True, chunk=20_000):
            for step in 0, 1, 1:
                shard, result = weights(9 * TILE, step), torch.zeros(8 * 9 * TILE, dtype=torch.bfloat16)
                mxcomm.all_gather_into_tensor(result, shard, codec="delta")
                assert_same_bits(result, shard.repeat(8))
    finally:
        dist.destroy_process_group()


def check_unlike_sizes(device):
    """The host does not wait between the calls, so their bases are on their way at the same time."""
    ranks, sizes = dist.get_world_size(), [23 * TILE + 5, 3 * TILE, 23 * TILE + 5, 1000, 9 * TILE]
    what = buffers.declared("gather", ALL_GATHER, "delta", 1.0)
    calls = [(key, step) for step in (0, 1, 1, 2) for key in (0, 1, 2, 3, 4, 4)]
    wholes = [weights(ranks * sizes[key], step * (key != 2), seed=key) for key, step in calls]
    shards = [whole.chunk(ranks)[dist.get_rank()].to(device) for whole in wholes]
    results = [torch.zeros_like(whole, device=device) for whole in wholes]
    for (key, _), result, shard in zip(calls, results, shards, strict=True):
        call_for(member(None), what, result, shard)(result, shard, False, key=1 + key)
    for result, whole in zip(results, wholes, strict=True):
        assert_same_bits(result, whole)


def check_on_gpu(hosts, cache_device):
    mxcomm.configure(cache_device=cache_device)
    check_every_bit(hosts, "default", "cuda")
    if len(set(hosts)) == 2 and hosts != "abbb":
        check_bytes(hosts, "default", "cuda", count=(40 << 20) // len(hosts))  # several chunks
    with route(collectives=False, chunk=40_000):
        check_unlike_sizes("cuda")


def check_capture():
    whole = weights(4 * TILE, 0).cuda()
    result, shard = torch.zeros_like(whole), whole.chunk(2)[dist.get_rank()].clone()
    mxcomm.all_gather_into_tensor(result, shard, codec="delta")
    dist.all_gather_into_tensor(result, shard)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mxcomm.all_gather_into_tensor(result, shard, codec="delta")
    shard.neg_()
    graph.replay()
    assert_same(result, -whole)
    assert mxcomm.stats()["all_gather_into_tensor"].calls == 1


@needs_gpu
def test_on_two_nccl_ranks():
    with contextlib.closing(Ranks(2, "nccl")) as job:
        for cache_device in "cpu", "cuda":
            job.run(check_on_gpu, "ab", cache_device)
            job.run(check_a_small_cache, "cuda", cache_device)
        job.run(check_refusals, "default", "cuda")
        job.run(check_capture)
        job.run(on_a_new_group, with_a_damaged_length, "default", 1 << 30, "cuda")
        job.run(on_a_new_group, with_other_bases, "default", "cuda")


@needs_gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_gpu_tensors_on_four_ranks(backend):
    with contextlib.closing(Ranks(4, backend)) as job:
        for hosts in "aabb", "abbb", *["abcd"] * (backend == "nccl"):
            job.run(check_on_gpu, hosts, "cpu")
