"""Enters in the ledger PyTorch's own calls, by a model of its algorithms, and our encoded sends."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, reasons, tap
from .._compat.request import Request
from .._observe import ledger
from .._observe.ledger import Row
from .._ops import messages, tapped
from .._policy import settings
from .observer import Observer

Stop = Callable[[], None]


class Line(NamedTuple):
    """How one of PyTorch's calls is counted. It holds for every call of the same size."""

    row: Row
    peer: int
    size: int


class Meter:
    def __init__(self) -> None:
        ledger.detailed = True
        self.observer: Observer | None = None
        self._rows: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Hashable, Row]] = (
            weakref.WeakKeyDictionary()
        )
        self._running, self._idle = 0, threading.Condition()

    def _row(self, request: Request, target: str, codec: str, reason: str, function: str = "") -> Row:
        """A receive is on the row of its send, which it times."""
        rows = self._rows.get(group := request.group) or self._rows.setdefault(group, {})
        if (
            row := rows.get(key := (request.name, target, codec, reason, function, request.first.device))
        ) is None:
            call = "send" if request.name == "recv" else request.name
            name = "" if reason else f"{target}.{call}"
            row = rows[key] = ledger.row(
                group, request.first.device, target, call, codec, reason, name, function
            )
        return row

    def line(self, request: Request, target: str, reason: str, function: str = "") -> Line:
        row = self._row(request, target, "none", reason, function)
        return Line(row, *_sent_to_one(request, row))

    def stock(self, request: Request, target: str, reason: str, function: str = "") -> dist.Work | None:
        return self.stock_on(self.line(request, target, reason, function), request)

    def stock_on(self, line: Line, request: Request) -> dist.Work | None:
        """Leaves a call to PyTorch, which is also the judge of its arguments."""
        (row, peer, size), name = line, request.name
        if name != "recv":
            row.count_stock(peer, size, request.first)
        # The receiver sees the time of a send, and calls that start as one have no time for each.
        is_timed = not (name == "send" or request.coalesced or tap.in_batch())
        stop = row.clock.start() if is_timed else None
        if self.observer is not None and row.key.reason == reasons.OBSERVED and name != "recv":
            observed = self.observer.start(row, request)  # It counts the bytes of untimed calls too.
            stop = _both(stop, observed) if is_timed and observed is not None else stop
        work = request.stock()
        if name == "all_to_all" or name == "scatter":
            row.add_by_peer(_sent_to_each(request))
        if stop is None:
            return work
        if work is None:  # It is on the caller's stream, or has ended.
            stop()
        elif name == "recv" or (name == "reduce_scatter" and row.gloo):  # They have no future.
            return work if request.several else tap.follow(work, stop)
        else:
            with contextlib.suppress(RuntimeError):  # Not every backend has futures.
                self._when_done(work.get_future(), stop)
        return work

    def _when_done(self, future: torch.futures.Future[Any], stop: Stop) -> None:
        def done(_: object) -> None:
            stop()
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

        with self._idle:
            self._running += 1
        future.add_done_callback(done)

    def finish(self) -> None:
        """Waits for the calls that are being timed. A callback into Python while it exits would abort it."""
        with self._idle:
            self._idle.wait_for(lambda: not self._running)

    def message(self, request: Request, target: str, codec: str) -> dist.Work | None:
        """Sends or receives with a codec."""
        row, tensor, group = self._row(request, target, codec, ""), request.first, request.group
        if request.name == "recv":
            stop = None if tap.in_batch() else row.clock.start()
            work = messages.receive(request, codec)
            return work if stop is None else tap.follow(work, stop)
        work = messages.send(request, codec, (row.calls + 1) * group.size() + group.rank())
        sent = ledger.Flat(codec, tensor.numel(), messages.encoded_size(request, codec))
        # On a GPU, measuring the error would load kernels, which can wait for ever behind a receive.
        sample_every = settings.current().sample_every if tensor.is_cpu and tensor.is_contiguous() else 0
        row.count_send(sent, tensor, sample_every, request.peer)
        return work


def _both(clock: Stop | None, observer: Stop) -> Stop:
    def stop() -> None:
        observer()
        if clock is not None:
            clock()

    return stop


def _bytes(side: list[Tensor]) -> int:
    size = 0
    for part in side:
        size += groups.sparse_bytes(part) if part.is_sparse else part.nbytes
    return size


def _sent_to_one(request: Request, row: Row) -> tuple[int, int]:
    """Returns the peer to which this rank sends, and the bytes. Reductions and gathers go round a ring."""
    name, rank, ranks, whole = request.name, request.group.rank(), len(row.ranks), _bytes(request.whole)
    after = (rank + 1) % ranks
    if name == "all_gather" or name == "reduce_scatter" or name == "all_reduce":
        return after, passes(row) * (1 + (name == "all_reduce")) * (whole - whole // ranks)
    if name == "send" or name == "gather":
        return (request.peer, whole) if request.peer != rank and 0 <= request.peer < ranks else (rank, 0)
    if name == "broadcast" or name == "reduce":
        return after, 0 if request.peer == (after if name == "broadcast" else rank) else whole
    return rank, 0


def _sent_to_each(request: Request) -> list[int]:
    ranks = request.group.size()
    if request.name == "scatter":
        sizes = [_bytes(request.src) // ranks] * ranks
    else:
        values = tapped.values_by_rank(request.src, request.splits[1], ranks)
        sizes = [count * request.first.itemsize for count in values] + [0] * (ranks - len(values))
    sizes[request.group.rank()] = 0
    return sizes


def passes(row: Row) -> int:
    """gloo's reduce-scatter is an all-reduce, and sends twice the bytes."""
    return 2 if row.gloo and row.key.call == "reduce_scatter" else 1
