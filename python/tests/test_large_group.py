"""Drives every collective at 256 ranks, as threads of this process."""

import collections
import itertools
import queue
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import mxcomm
from support import assert_same, gaussian, round_trip, route

RANKS = 256


class Hub:
    def __init__(self, size):
        self.offers, self.barrier = [None] * size, threading.Barrier(size, timeout=120)
        self.mail = collections.defaultdict(queue.SimpleQueue)


class InProcess(dist.ProcessGroup):
    """Has NCCL's manners: a collective needs every rank, and sizes must match."""

    def __init__(self, hub, rank):
        super().__init__(rank, len(hub.offers))
        self.hub = hub

    def _collective(self, dst, offer, combine):
        self.hub.offers[self.rank()] = offer
        self.hub.barrier.wait()
        result = combine(self.hub.offers)
        self.hub.barrier.wait()
        dst.copy_(result.view_as(dst))
        return types.SimpleNamespace(wait=lambda: None)

    def allreduce(self, tensors, options):
        return self._collective(tensors[0], tensors[0], lambda all: torch.stack(all).sum(0))

    def _allgather_base(self, dst, src, options):
        return self._collective(dst, src, torch.cat)

    def alltoall_base(self, dst, src, receives, sends, options):
        def combine(offers):
            parts = [data[ends[rank] : ends[rank + 1]] for data, ends in offers]
            assert list(map(len, parts)) == receives
            return torch.tensor(bytearray(b"".join(parts)), dtype=torch.uint8)

        rank = self.rank()
        return self._collective(dst, (src.numpy().tobytes(), [0, *itertools.accumulate(sends)]), combine)

    def send(self, tensors, peer, tag):
        self.hub.mail[self.rank(), peer].put(tensors[0].clone())
        return types.SimpleNamespace(wait=lambda: None)

    def recv(self, tensors, peer, tag):
        box = self.hub.mail[peer, self.rank()]
        return types.SimpleNamespace(wait=lambda: tensors[0].copy_(box.get(timeout=120).view_as(tensors[0])))


def on_every_rank(function, size=RANKS):
    hub = Hub(size)
    groups = [InProcess(hub, rank) for rank in range(size)]

    def guarded(group):
        try:
            return function(group.rank(), group)
        except BaseException:
            hub.barrier.abort()
            raise

    with route(False, chunk=144), ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(guarded, group) for group in groups]
    for future in sorted(futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)):
        future.result()
    return [future.result() for future in futures]


def test_exchanges():
    draw = random.Random(0)
    # Rank 7 is sent several chunks by a few ranks, of which the others know nothing.
    splits = [
        [9 if (to, at % 50) == (7, 0) else draw.randrange(2) for to in range(RANKS)] for at in range(RANKS)
    ]
    tokens = [gaussian(sum(row), 64, seed=rank) for rank, row in enumerate(splits)]
    batch, dims = ([draw.choice(sizes) for _ in range(RANKS)] for sizes in ([0, 1, 2], [0, 8, 24]))
    matrix = gaussian(sum(batch), sum(dims))

    def exchange(rank, group):
        guests = mxcomm.all_to_all(tokens[rank], [row[rank] for row in splits], splits[rank], group)
        return guests.detach(), mxcomm.pooled_all_to_all(
            matrix.split(dims, 1)[rank], batch, dims, group
        ).detach()

    guests, rows = zip(*on_every_rank(exchange), strict=True)
    sent = [round_trip(x, "mx4:8").split(row) for x, row in zip(tokens, splits, strict=True)]
    assert_same(list(guests), [torch.cat([parts[rank] for parts in sent]) for rank in range(RANKS)])
    assert_same(torch.cat(rows), round_trip(matrix, "mx4:8"))


def test_reductions():
    terms = gaussian(RANKS, RANKS, 272, dtype=torch.bfloat16)

    def reduce(rank, group):
        total, shard, whole = terms[rank].flatten()[:-5].clone(), terms[0, 0].clone(), terms[0].clone()
        mxcomm.all_reduce(total, dist.ReduceOp.AVG, group)
        mxcomm.reduce_scatter_tensor(shard, terms[rank], group=group)
        mxcomm.all_gather_into_tensor(whole, shard, group)
        return total, whole

    def summed(values):
        return sum(round_trip(term.float(), "mx4:16") for term in values)

    mean = round_trip(summed(terms.flatten(1)[:, :-5]) / RANKS, "mx4:16").bfloat16()
    gathered = round_trip(summed(terms).bfloat16(), "mx4:16")
    assert all(
        torch.equal(total, mean) and torch.equal(whole, gathered) for total, whole in on_every_rank(reduce)
    )


def test_only_the_first_call_of_a_kind_is_checked_on_request():
    def checks(rank, group):
        mxcomm.all_reduce(torch.ones(64), group=group)  # Finding the domains is always checked.
        counted, allreduce = [], group.allreduce
        group.allreduce = lambda *args: (counted.append(1), allreduce(*args))[1]
        for rows, codec in [(2, "mx4:8"), (4, "mx4:8"), (6, "mx4:8"), (2, "int8")]:
            x = torch.ones(rows, 32)
            mxcomm.all_to_all_single(out := torch.empty_like(x), x, group=group, codec=codec)
            assert_same(out, x)
        return len(counted)

    assert on_every_rank(checks, 2) == [4, 4]
    mxcomm.configure(check="first")
    assert on_every_rank(checks, 2) == [2, 2]
