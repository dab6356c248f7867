"""The one account of this process's traffic, from which `stats()` and a job's report are both read."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, meshes
from .._native.tensors import Piece
from . import samples, traffic
from .clock import Clock

detailed = False
"""Rows also keep times and samples of values, which only a job's report needs."""

lock = threading.Lock()
"""Guards the rows' counts. A group's calls run on two threads, and groups can share a row."""


class Key(NamedTuple):
    """A line of a job's report."""

    target: str  # "" for traffic that none covers
    group: str
    call: str
    codec: str
    reason: str  # why it is exact, if it is
    function: str = ""  # that made it, if naming that would give it a codec


class Sent(Protocol):
    """What one call sends to other ranks."""

    @property
    def sent_values(self) -> int: ...
    @property
    def sent_bytes(self) -> int: ...
    @property
    def stock_between_values(self) -> int: ...
    @property
    def between_bytes(self) -> int: ...
    @property
    def encodes(self) -> int: ...
    @property
    def traffic(self) -> tuple[str, Sequence[Piece]]:
        """The codec, and the pieces of the source. They are slow to get, and seldom needed."""


class Unencoded(NamedTuple):
    """A plan's traffic, when PyTorch's own collective sends it instead."""

    plan: Sent
    value_bytes: int
    encodes: int = 0

    @property
    def sent_values(self) -> int:
        return self.plan.sent_values

    @property
    def sent_bytes(self) -> int:
        return self.plan.sent_values * self.value_bytes

    @property
    def stock_between_values(self) -> int:
        return self.plan.stock_between_values

    @property
    def between_bytes(self) -> int:
        return self.plan.stock_between_values * self.value_bytes

    @property
    def traffic(self) -> tuple[str, Sequence[Piece]]:
        return self.plan.traffic


class Flat(NamedTuple):
    """A whole tensor in one codec, with no plan to say where it goes."""

    codec: str
    sent_values: int
    sent_bytes: int
    stock_between_values: int = 0
    between_bytes: int = 0

    @property
    def encodes(self) -> bool:
        return self.codec != "none"

    @property
    def traffic(self) -> tuple[str, Sequence[Piece]]:
        return self.codec, [Piece(0, 1, self.sent_values, self.sent_values)] * bool(self.sent_values)


class Row:
    """The calls of one line of the report and one name, on all groups that have the same ranks."""

    def __init__(self, key: Key, name: str, ranks: tuple[int, ...], device: torch.device, gloo: bool) -> None:
        """`name` is that in the statistics, or "" for calls that they leave out. `ranks` are the job's."""
        self.key, self.name, self.ranks, self.device, self.gloo = key, name, ranks, device, gloo
        self.calls = self.raw = self.raw_between = self.sent = self.sent_between = 0
        """Of our own calls, `raw` counts the bytes before encoding, and `sent` those after."""
        self.uncached = 0
        """The bytes of values that the codec delta sent whole, for want of a base."""
        self.raw_by_peer, self.saved_by_peer = [0] * len(ranks), [0] * len(ranks)
        """The bytes of PyTorch's calls, and of sends. Only the report knows those peers' domains."""
        self.latest: tuple[int, Sent, torch.dtype, str] | None = None
        """The latest of our calls: its place among all rows' calls, its traffic, its type and its route."""
        self.reset_at = 0, 0, 0, 0, 0, 0
        """The `totals` when the statistics last started anew."""
        self.calls_to_sample = 0
        self.errors, self.values, self.clock = samples.Errors(), samples.Values(), Clock(device)

    def totals(self) -> tuple[int, int, int, int, int, int]:
        return self.calls, self.raw, self.sent, self.sent_between, self.raw_between, self.uncached

    def count(
        self, sent: Sent, src: Tensor, sample_every: int = 0, route: str = "backend"
    ) -> Callable[[], None] | None:
        """Counts one of our calls, whose packed source has not been overwritten yet.

        If the call is to be timed, it returns what to call at its end.
        """
        self._count(sent, src, sample_every, route)
        if traffic.request is not None and self.name and traffic.is_wanted(self.name, src):
            traffic.save(self.name, src, sent.traffic[1])
        return self.clock.start() if detailed else None

    def _count(self, sent: Sent, src: Tensor, sample_every: int, route: str) -> None:
        with lock:
            self.calls += 1
            self.raw += sent.sent_values * src.itemsize
            self.raw_between += sent.stock_between_values * src.itemsize
            self.sent += sent.sent_bytes
            self.sent_between += sent.between_bytes
            self.latest = next(_order), sent, src.dtype, route
            if sample_every and sent.encodes:
                self.calls_to_sample = min(self.calls_to_sample, sample_every) - 1
                if self.calls_to_sample <= 0 and self.errors.measure(src, *sent.traffic):
                    self.calls_to_sample = sample_every
            if detailed and self.calls >= self.values.due and self.key.codec != "delta":
                self.values.keep(src, self.calls)

    def add_changes(self, sent: int, between: int, uncached: int) -> None:
        """Adds what a call of the codec delta has sent in the rounds that vary."""
        with lock:
            self.sent += sent
            self.sent_between += between
            self.uncached += uncached

    def count_stock(self, peer: int, size: int, sample: Tensor) -> None:
        """Counts a call of PyTorch's, in which this rank sent so many bytes to one peer."""
        with lock:
            self.calls += 1
            self.raw_by_peer[peer] += size
            if self.calls >= self.values.due and self.key.target:
                self.values.keep(sample, self.calls)

    def add_by_peer(self, sizes: Iterable[int]) -> None:
        """Adds bytes for each peer to the call of PyTorch's that was last counted."""
        with lock:
            self.raw_by_peer = list(map(operator.add, self.raw_by_peer, sizes))

    def count_send(self, sent: Flat, src: Tensor, sample_every: int, peer: int) -> None:
        """Counts an encoded send. The report learns from the peer whether it left the domain."""
        self._count(sent, src, sample_every, "backend")
        with lock:
            self.raw_by_peer[peer] += src.nbytes
            self.saved_by_peer[peer] += src.nbytes - sent.sent_bytes


rows: dict[tuple[Key, str, tuple[int, ...], torch.device], Row] = {}
"""Nothing here refers to a process group, so groups that come and go add no rows."""

_order = itertools.count()


def row(
    group: dist.ProcessGroup | None,
    device: torch.device,
    target: str,
    call: str,
    codec: str,
    reason: str = "",
    name: str = "",
    function: str = "",
) -> Row:
    """Returns the row for some calls. Those of no group appear only in the statistics."""
    ranks: tuple[int, ...] = ()
    if group is not None:
        known = groups.global_ranks(group) if groups.is_of_this_job(group) else None
        ranks = tuple(known or [-1] * group.size())
    key = Key(target, "" if group is None else meshes.describe(group), call, codec, reason, function)
    if (found := rows.get((key, name, ranks, device))) is None:
        gloo = group is not None and groups.abilities(group, device).tagged
        found = rows.setdefault((key, name, ranks, device), Row(key, name, ranks, device, gloo))
    return found
