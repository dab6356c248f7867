"""Callbacks, signals, threads and lost peers."""

import contextlib
import datetime
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import mxcomm
from mxcomm._compat import timeouts
from mxcomm._core.group import member
from mxcomm._links import gloo
from support import ROOT, Ranks, route


def check_calls_inside_callbacks():
    def again(depth):
        def callback(_):
            mxcomm.all_reduce(x)
            future = mxcomm.all_reduce(x, async_op=True).get_future()
            return (future.then(again(depth - 1)) if depth else future).wait()

        return callback

    x = torch.ones(1 << 18)
    time.sleep(0.3 * dist.get_rank())  # Rank 0's callback then runs when the call ends, and not at once.
    mxcomm.all_reduce(x, async_op=True).get_future().then(again(2)).wait()
    assert (x == 2**7).all()


def test_a_callback_may_make_calls_and_wait_for_them(ranks):
    ranks(2).run(check_calls_inside_callbacks)


def check_interruption(values):
    x = torch.ones(values)
    dist.barrier()
    if dist.get_rank() == 0:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            mxcomm.all_reduce(x)
            time.sleep(60)
        signal.signal(signal.SIGALRM, before)
    else:
        time.sleep(0.6)
        mxcomm.all_reduce(x)
    mxcomm.all_reduce(x)  # as a job that lives on to save would
    assert (x == 4).all()


def check_interruption_over_gloo(values):
    with route(False, chunk=1 << 19):
        check_interruption(values)


@pytest.mark.parametrize("values", [64, 1 << 22])
@pytest.mark.parametrize("over_gloo", [False, True], ids=["shared", "gloo"])
def test_an_interrupted_rank_ends_its_call_and_the_group_goes_on(ranks, values, over_gloo):
    ranks(2).run(check_interruption_over_gloo if over_gloo else check_interruption, values)


def check_status():
    good = mxcomm.all_reduce(x := torch.ones(64), async_op=True)
    assert good.result()[0] is x and good.is_completed() and good.is_success() and good.exception() is None
    bad = mxcomm.all_reduce(torch.ones(64 << dist.get_rank()), async_op=True)
    for wait in bad.wait, bad.get_future().wait:
        with pytest.raises(mxcomm.MismatchError):
            wait()
    assert bad.is_completed() and not bad.is_success() and isinstance(bad.exception(), mxcomm.MismatchError)


def test_a_work_says_how_it_ended(ranks):
    ranks(2).run(check_status)


def numbers_drawn_by_threads():
    group, drawn = member(None), []
    threads = [
        threading.Thread(target=lambda: drawn.extend(group.count("x", False)[0] for _ in range(20_000)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(drawn)


def test_threads_never_get_the_same_call_number(ranks):
    assert ranks(1).run(numbers_drawn_by_threads) == [list(range(80_000))]


def check_culprit(culprit, how, midway, **options):
    """The others must name the rank, and keep none of the call's memory."""
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=60 if how == "killed" else 3))
    x = torch.ones(1 << 23)
    mxcomm.all_reduce(x, group=group, **options)
    if dist.get_rank() == culprit:
        if midway:
            wait, waits = gloo._Transfer.wait, iter(range(midway))
            gloo._Transfer.wait = lambda *args: time.sleep(600) if next(waits, None) is None else wait(*args)
            mxcomm.all_reduce(x, group=group, async_op=True, **options)
        if how == "killed":
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return
    work, memory = (
        mxcomm.all_reduce(x, group=group, async_op=True, **options),
        weakref.ref(x.untyped_storage()),
    )
    with pytest.raises(RuntimeError, match=f"mxcomm: rank {culprit} has stopped"):
        work.wait()
    del work, x
    gc.collect()
    assert memory() is None
    with pytest.raises(
        RuntimeError, match=f"an earlier exchange on this process group failed.*rank {culprit}"
    ):
        mxcomm.all_reduce(torch.ones(64), group=group)


@pytest.mark.parametrize(("how", "midway"), [("stopped", 0), ("stopped", 1), ("killed", 1)])
def test_the_rank_at_fault_is_named(how, midway):
    with contextlib.closing(Ranks(3, apart=[0, 1, 2])) as job:
        job.run(check_culprit, 1, how, midway)


def test_a_destroyed_group_is_freed_with_its_threads():
    script = """
import weakref, torch, torch.distributed as dist, mxcomm
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mxcomm.all_to_all(torch.ones(4, 16))
group = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
assert group() is None
"""
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=120)


def read_timeout():
    return timeouts.seconds(dist.group.WORLD, torch.device("cpu"))


def test_peer_memory_learns_the_groups_timeout(ranks):
    assert ranks(2).run(read_timeout) == [180, 180]
