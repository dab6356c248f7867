import datetime
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import mxcomm
from support import Ranks, assert_same, gaussian, round_trip, route


def exchange(shape=(6, 16), dtype=torch.float32, codec="mx4:8", splits=None, async_op=False, **settings):
    mxcomm.configure(**settings)
    out = torch.full(shape, 7, dtype=dtype)
    try:
        work = mxcomm.all_to_all_single(
            out, torch.ones_like(out), None, splits, async_op=async_op, codec=codec
        )
        if async_op:
            work.wait()
    except mxcomm.MismatchError:
        assert (out == 7).all()
        raise
    finally:
        mxcomm.configure(check="always", warmup=0, min_bytes=0)
    return out


def check_mismatch(odd, message, tagged):
    with route(not tagged):
        with pytest.raises(mxcomm.MismatchError, match=message):
            exchange(**odd if dist.get_rank() == 1 else {})
        assert (exchange() == 1).all()


@pytest.mark.parametrize("tagged", [True, False], ids=["gloo", "collectives"])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"shape": (9, 16)}, "rank 0 sends 2x16 values as mx4:8 to rank 1, which expects 3x16"),
        ({"shape": (3, 32)}, "rank 0 sends 2x16 values as mx4:8 to rank 1, which expects 1x32"),
        ({"shape": (60_000, 16)}, "expects 20000x16"),
        ({"shape": (6, 15)}, "expects 2x15"),
        ({"shape": (0, 16)}, "expects nothing"),
        ({"splits": [1, 2, 3]}, "rank 1 sends 1x16 values as mx4:8 to rank 0, which expects 2x16"),
        ({"dtype": torch.bfloat16}, "dtype is torch.float32 on rank 0 and torch.bfloat16 on rank 1"),
        ({"dtype": torch.int32}, "torch.int32 on rank 1"),
        ({"codec": "mx4:8:floor"}, "codec is mx4:8 on rank 0 and mx4:8:floor on rank 1"),
        ({"codec": "auto"}, "auto on rank 1"),
        ({"check": "first"}, "check is always on rank 0 and first on rank 1"),
        ({"warmup": 3}, "warmup is 0 on rank 0 and 3 on rank 1"),
        ({"min_bytes": 1}, "min_bytes is 0 on rank 0 and 1 on rank 1"),
    ],
)
def test_every_rank_learns_of_a_mismatch_and_the_group_goes_on(ranks, odd, message, tagged):
    ranks(3).run(check_mismatch, odd, message, tagged)


def test_an_async_mismatch_raises_at_wait(ranks):
    ranks(3).run(check_mismatch, {"shape": (9, 16), "async_op": True}, "expects 3x16", True)


def check_bad_arguments():
    x = torch.ones(4, 8)
    for call, message in [
        (lambda: mxcomm.all_to_all_single(x.half(), x), "output is torch.float16"),
        (lambda: mxcomm.all_to_all_single(x.to("meta"), x), "on meta"),
        (lambda: mxcomm.all_to_all_single(torch.ones(8, 4).t(), x), "contiguous"),
        (lambda: mxcomm.all_to_all(x.to("meta")), "not on meta"),
        (lambda: mxcomm.all_to_all(x[:3]), "3 rows do not divide among 2 ranks"),
        (lambda: mxcomm.all_to_all(x[0, 0]), "no dimension"),
        (lambda: mxcomm.all_to_all(x, [2, 2], [1, 2]), "sum to 3, but the input has 4 rows"),
        (lambda: mxcomm.all_to_all(x, [5, -1]), "none negative"),
        (lambda: mxcomm.all_to_all(x, [4]), "must be 2 sizes"),
        (lambda: mxcomm.all_to_all(x, backward_codec="mx3"), "mx3"),
        (lambda: mxcomm.pooled_all_to_all(x, [2, 2], [9, 9]), r"shape \[4, 9\] on rank ., not \[4, 8\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_same(mxcomm.all_to_all(x, torch.tensor([2, 2]), torch.tensor([2, 2])).detach(), x)


def test_bad_arguments_raise_before_anything_is_sent(ranks):
    ranks(2).run(check_bad_arguments)


def test_a_collective_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        mxcomm.all_to_all(torch.ones(4))


def check_lost_peer(dies):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=120 if dies else 5))
    x = torch.ones(4, 8)
    mxcomm.all_to_all(x, group=group)
    if dist.get_rank() == 1:
        if dies:
            signal.setitimer(signal.ITIMER_REAL, 2)
        return
    with pytest.raises(RuntimeError, match="rank 1 has stopped.*" + ("by peer" if dies else "Timed out")):
        mxcomm.all_to_all(x, group=group, async_op=True).wait()
    with pytest.raises(RuntimeError, match="an earlier exchange on this process group failed"):
        mxcomm.all_to_all(x, group=group)


@pytest.mark.parametrize("dies", [True, False], ids=["dead", "silent"])
@pytest.mark.parametrize("apart", [[], [0, 1]], ids=["shared", "gloo"])
def test_a_lost_peer_is_an_error(dies, apart):
    job = Ranks(2, apart=apart)
    try:
        job.run(check_lost_peer, dies)
    finally:
        job.close()


def check_data_loader():
    exchange(async_op=True)
    samples = gaussian(40, 16)
    for _ in range(2):
        loader = DataLoader(samples, batch_size=4, num_workers=2, multiprocessing_context="fork", timeout=120)
        for batch, expected in zip(loader, samples.split(4), strict=True):
            half = round_trip(expected, "mx4:8").chunk(2)[dist.get_rank()]
            assert_same(mxcomm.all_to_all(batch).detach(), half.repeat(2, 1))


def test_forked_data_loader_workers_keep_running(ranks):
    ranks(2).run(check_data_loader)


def in_forked_child(function):
    """Returns what the function returns or raises."""
    ours, theirs = multiprocessing.Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(str(error))
        finally:
            os._exit(0)
    try:
        assert ours.poll(120), "the child hangs"
        return ours.recv()
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def check_forks():
    def encode():
        return mxcomm.encode(torch.ones(8)).tolist()

    in_child = in_forked_child(encode)
    assert "parent's process groups" in in_forked_child(exchange)
    assert in_child == encode()
    assert "forked after its parent first used mxcomm" in in_forked_child(encode)


def test_a_forked_child_works_or_raises_at_once():
    job = Ranks(1)  # Its own, so that the library is not loaded yet.
    try:
        job.run(check_forks)
    finally:
        job.close()
