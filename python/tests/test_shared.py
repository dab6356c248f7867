"""Shared memory between the ranks of a gloo group."""

import contextlib
import datetime
import functools
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mxcomm
import mxcomm.ddp
from mxcomm._links.link import buffers
from mxcomm._links.shared import _Binding
from mxcomm._links.staged import StagedTransfer
from mxcomm._native.shared import SharedMemory
from support import ROOT, Ranks, assert_same, gaussian

CODECS = [
    "none",
    "bf16",
    "fp16",
    "mx4:8",
    "mx4:16:stochastic=7",
    "int8:row",
    "e4m3fn:32",
    "e5m2fnuz:row",
    "rot4",
]
# MXCOMM_TEST_CALLS=100000 makes the long run.
CALLS = int(os.environ.get("MXCOMM_TEST_CALLS", 2000))


def new_group(apart=(), ranks=None, seconds=120):
    """Returns a group that has made a call, in which the ranks `apart` use only gloo."""
    group = dist.new_group(ranks, timeout=datetime.timedelta(seconds=seconds))
    with mock.patch.dict(os.environ, MXCOMM_ROUTE="network" if dist.get_rank() in apart else ""):
        if ranks is None or dist.get_rank() in ranks:
            mxcomm.all_reduce(torch.ones(1), group=group)
    return group


def every_collective(group, seed, codec, most):
    rng, rank, size = random.Random(seed), dist.get_rank(), dist.get_world_size()
    dtype, options = rng.choice([torch.float32, torch.bfloat16]), {"group": group, "codec": codec}

    def values(*shape):
        return gaussian(*shape, seed=100 * seed + rank, dtype=dtype)

    splits = [[rng.choice([0, rng.randrange(most)]) for _ in range(size)] for _ in range(size)]
    sends, receives = splits[rank], [row[rank] for row in splits]
    for src in values(sum(sends)), values(sum(sends)).mul(1000).long():
        mxcomm.all_to_all_single(dst := src.new_empty(sum(receives)), src, receives, sends, **options)
        yield dst
    batch, dims = ([rng.choice([0, 1, limit]) for _ in range(size)] for limit in (most // 100, 100))
    src = values(sum(batch), dims[rank]).requires_grad_()
    yield (dst := mxcomm.pooled_all_to_all(src, batch, dims, backward_codec=codec, **options)).detach()
    yield torch.autograd.grad(dst, src, values(*dst.shape))[0]
    shard = rng.randrange(most)
    mxcomm.reduce_scatter_tensor(dst := values(shard), values(size * shard), **options)
    yield dst
    mxcomm.all_gather_into_tensor(dst := values(size * shard), values(shard), **options)
    yield dst
    mxcomm.all_reduce(dst := values(size * shard + 1), **options)
    yield dst


def check_same_bits(apart, domains):
    rank, everyone = dist.get_rank(), range(dist.get_world_size())
    mxcomm.configure(domain=domains[rank])
    shared, network = new_group(apart), new_group(everyone)
    for seed, codec in enumerate(CODECS):
        most = {"none": 200_000, "int8:row": 400_000}.get(codec, 300)
        expected = list(every_collective(network, seed, codec, most))
        assert {stats.route for stats in mxcomm.stats().values()} == {"network"}
        assert_same(list(every_collective(shared, seed, codec, most)), expected)
    return {stats.route for stats in mxcomm.stats().values()}, str(mxcomm.stats())


@pytest.mark.parametrize(("domains", "apart"), [("aa", []), ("abab", []), ("aaab", [3]), ("aaaa", [1])])
def test_the_bits_are_those_of_gloo(ranks, domains, apart):
    routes, table = ranks(len(domains)).run(check_same_bits, apart, domains)[0]
    assert routes == {"shared memory and network" if apart else "shared memory"}
    assert "shared memory" in table


def check_staged():
    """Rank 0's tensors take the way of a GPU's, and meet the others' in the same calls."""

    def staged(binding, dst, src):
        on_host = functools.partial(binding.open_on, in_place=False)
        return StagedTransfer(binding.plan, on_host, *buffers(binding.plan, dst, src))

    expected = list(every_collective(new_group(range(4)), 1, "int8:row", 400_000))
    for group in new_group(), new_group([3]):
        with mock.patch.object(_Binding, "open", staged if dist.get_rank() == 0 else _Binding.open):
            assert_same(list(every_collective(group, 1, "int8:row", 400_000)), expected)


def test_staged_bytes_take_shared_memory_too(ranks):
    ranks(4).run(check_staged)


def gradients(group):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)
    mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback())
    for step in range(4):
        model(gaussian(4, 512, seed=10 * step + dist.get_rank())).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def check_buckets():
    expected = gradients(new_group(range(4)))
    for apart in [], [0]:
        assert_same(gradients(new_group(apart)), expected)


def test_ddps_buckets_may_overlap(ranks):
    ranks(4).run(check_buckets)


def check_one_native_call():
    x = torch.ones(1 << 22)
    mxcomm.all_reduce(x)
    with mock.patch.object(SharedMemory, "do", autospec=True, side_effect=SharedMemory.do) as do:
        mxcomm.all_reduce(x)
    assert do.call_count == 1 and (x == 4).all()


def test_a_call_on_one_host_is_one_call_of_the_library(ranks):
    ranks(2).run(check_one_native_call)


def hammer(group, calls):
    rank, size, together, alone = group.rank(), group.size(), random.Random(0), random.Random(group.rank())
    for call in range(calls):
        each = together.randrange(400_000 if call % 500 == 0 else 1 << together.randrange(11))
        if (draw := alone.random()) < 0.01:
            time.sleep(draw)
        base = torch.arange(each, dtype=torch.float32) + call
        mxcomm.all_to_all_single(
            dst := torch.empty(size, each), (base + rank).repeat(size, 1), group=group, codec="none"
        )
        assert torch.equal(dst, base + torch.arange(size).unsqueeze(1))
    return True


def check_overlapping_groups():
    groups = [new_group(ranks=ranks) for ranks in ([0, 1, 2], [1, 2, 3])]
    ours, done = [group for group in groups if isinstance(group, dist.ProcessGroup)], []
    threads = [threading.Thread(target=lambda g=g: done.append(hammer(g, CALLS // 4))) for g in ours]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert done == [True] * len(ours)


def check_no_byte_is_stale():
    hammer(dist.group.WORLD, CALLS)


def test_no_byte_is_stale(ranks):
    ranks(2).run(check_no_byte_is_stale)
    ranks(4).run(check_overlapping_groups)


def check_mismatch():
    odd = dist.get_rank() == 1
    # Empty, small, several rounds, and a row longer than a cell.
    for values, codec in [(0, "mx4:8"), (64, "mx4:8"), (1 << 22, "mx4:8"), (1 << 22, "int8:row")]:
        dst = torch.full([values + 4 * odd], 7.0)
        with pytest.raises(mxcomm.MismatchError, match="which expects"):
            mxcomm.all_to_all_single(dst, torch.ones_like(dst), codec=codec)
        assert (dst == 7).all()
        assert (mxcomm.all_to_all(torch.ones(1 << 21)) == 1).all()
    with pytest.raises(mxcomm.MismatchError, match="feedback is"):
        mxcomm.all_reduce(torch.ones(64), **{"feedback": mxcomm.ErrorFeedback(), "key": "x"} if odd else {})
    mxcomm.all_reduce(x := torch.ones(64))
    assert (x == 4).all()


def test_a_mismatch_writes_nothing_and_the_group_goes_on(ranks):
    ranks(4).run(check_mismatch)


def check_culprit(how):
    dist.barrier()
    group, x = new_group(seconds=3 if how == signal.SIGSTOP else 120), torch.zeros(1 << 23)
    if dist.get_rank() == 1:
        if os.fork() == 0:  # A data loader's worker has the file open.
            time.sleep(10)
            os._exit(0)
        threading.Timer(0.3, os.kill, [os.getpid(), how]).start()
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="mxcomm: rank 1 has stopped"):
        while True:
            mxcomm.all_reduce(x, group=group)
    assert time.monotonic() - start < 60
    with pytest.raises(RuntimeError, match=r"an earlier exchange on this process group failed.*rank 1"):
        mxcomm.all_reduce(x, group=group)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_ends_in_the_middle_of_a_call_is_named(how):
    with contextlib.closing(Ranks(4)) as job:
        job.run(check_culprit, how, without=1)


def test_a_process_exits_while_its_call_waits(tmp_path):
    script = """
import sys, time, torch, torch.distributed as dist, mxcomm
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
mxcomm.all_reduce(x := torch.ones(64))
if dist.get_rank():
    sys.stdin.read()
else:
    mxcomm.all_reduce(x, async_op=True)
    time.sleep(0.3)
"""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", script, rank, tmp_path / "store"] for rank in "01"]
    with subprocess.Popen(commands[1], env=env, stdin=subprocess.PIPE):
        subprocess.run(commands[0], env=env, check=True, timeout=120)


def files():
    links = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(str(path.readlink()))
    return [link for link in links if link.startswith("/memfd:mxcomm")]


def check_release():
    gc.collect()
    before = files()
    group = new_group()
    assert len(files()) == len(before) + 1
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert files() == before


def test_the_memory_goes_with_its_group(ranks):
    ranks(2).run(check_release)


def check_settings():
    def route(group):
        mxcomm.all_reduce(torch.ones(8), group=group)
        return mxcomm.stats()["all_reduce"].route

    mxcomm.configure(route="network")
    assert route(dist.new_group()) == "network"
    mxcomm.configure(route="peer")
    assert route(dist.new_group()) == "shared memory"
    mxcomm.configure(route="")
    with (
        mock.patch.dict(os.environ, MXCOMM_ROUTE=["peer", "network"][dist.get_rank()]),
        pytest.raises(RuntimeError, match=r"rank 0 cannot share memory with rank 1.*its route is network"),
    ):
        route(dist.new_group())


def test_the_route_can_be_chosen(ranks):
    ranks(2).run(check_settings)
