"""Enters each call in the ledger: PyTorch's by a model of its algorithm, and ours by their plans."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, meshes, tap
from .._compat.tap import Call
from .._core.run import Run
from .._native.plan import ALL_REDUCE, BUCKET, EXCHANGE, POOLED, REDUCE_SCATTER
from .._observe import stats
from .._observe.ledger import Key, Ledger, Row
from .._ops import buffers, tapped
from .._policy import targets

_CALLS = {pattern: name for name, pattern in tapped.PATTERNS.items()}
_CALLS |= {POOLED: _CALLS[EXCHANGE], BUCKET: _CALLS[ALL_REDUCE]}


class Meter:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._targets: dict[str, str] = {}
        self._codecs: dict[str, str] = {}
        self._numbers: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count(1)

    def name(self, target: str, call: str) -> str:
        """Names our calls for a target, as the statistics and the profiler show them."""
        self._targets[name := f"{target}.{call}"] = target
        return name

    def stock(self, call: Call, target: str, reason: str) -> dist.Work | None:
        """Leaves a call to PyTorch."""
        row = self._count(call, target, "none", reason, None)
        # The receiver sees the time of a send, and a batch has no time for each part.
        stop = None if call.name == "send" or tap.in_batch() else row.clock()
        work = call.stock()
        if stop is None:
            return work
        if work is None:  # It is on the caller's stream.
            stop()
        elif call.name == "recv" or (call.name == "reduce_scatter" and _is_gloo(call.group, row.device)):
            return work if call.several else tap.follow(work, stop)  # They have no future.
        else:
            with contextlib.suppress(RuntimeError):  # Not every backend has futures.
                work.get_future().add_done_callback(lambda _: stop())
        return work

    def message(self, call: Call, target: str, codec: str) -> dist.Work | None:
        """Sends or receives with a codec."""
        row = self._count(call, target, codec, "", tapped.encoded_size(call, codec))
        stop = None if call.name == "send" or tap.in_batch() else row.clock()
        work = tapped.message(call, codec, row.calls * call.group.size() + call.group.rank())
        return work if stop is None else tap.follow(work, stop)

    @contextlib.contextmanager
    def around(self, run: Run) -> Iterator[None]:
        """Counts one of our own calls."""
        what, group, src = run.kind.what, run.kind.group.process_group, run.src
        name = what.name.removesuffix(buffers.EXACT)
        target = self._targets.get(
            name, targets.EMBEDDINGS if name.startswith("torchrec.") else targets.SCRIPT
        )
        if first := name == what.name:
            self._codecs[name] = what.codec
        row = self._row(
            Key(target, _describe(group), _CALLS[what.pattern], self._codecs[name], ""), group, src
        )
        sent = stats.Unencoded(run.plan, src.itemsize) if run.stock else run.plan
        passes = _passes(what.pattern, group, src.device)
        with self.ledger.lock:
            row.sent += sent.sent_bytes
            row.sent_between += sent.between_bytes
            if first:
                row.calls += 1
                row.stock += sent.sent_values * src.itemsize * passes
                row.stock_between += sent.stock_between_values * src.itemsize * passes
                row.sample(src)
            stop = row.clock()
        yield
        if stop is not None:
            stop()

    def _row(self, key: Key, group: dist.ProcessGroup, tensor: Tensor) -> Row:
        def ranks() -> list[int]:
            return groups.global_ranks(group) or [-1] * group.size()

        number = self._numbers.get(group) or self._numbers.setdefault(group, next(self._counter))
        return self.ledger.row(key, number, tensor.device, ranks)

    def _count(self, call: Call, target: str, codec: str, reason: str, encoded: int | None) -> Row:
        name = "send" if call.name == "recv" else call.name
        row = self._row(Key(target, _describe(call.group), name, codec, reason), call.group, call.first)
        if call.name != "recv":
            peers, sizes = _stock_bytes(call)
            with self.ledger.lock:
                row.calls += 1
                row.by_peer[0, peers] += sizes
                row.by_peer[1, peers] += sizes if encoded is None else encoded
                row.by_peer[:, call.group.rank()] = 0
                if target:
                    row.sample(call.first)
        return row


def _describe(group: dist.ProcessGroup) -> str:
    names = meshes.names.get(group) or ["all" if group is dist.group.WORLD else "unnamed"]
    return f"{'/'.join(names)} ({group.size()})"


def _is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    return groups.abilities(group, device).tagged


def _passes(pattern: int, group: dist.ProcessGroup, device: torch.device) -> int:
    """gloo's reduce-scatter is an all-reduce."""
    return 2 if pattern == REDUCE_SCATTER and _is_gloo(group, device) else 1


def _bytes(side: list[Tensor]) -> int:
    return sum(groups.sparse_bytes(part) if part.is_sparse else part.nbytes for part in side)


def _stock_bytes(call: Call) -> tuple[int | slice, int | np.ndarray]:
    """Returns the peers to which this rank sends, and their bytes. Reductions and gathers go round a ring."""
    rank, ranks, whole = call.group.rank(), call.group.size(), _bytes(call.whole)
    after = (rank + 1) % ranks
    if call.name == "all_to_all":
        return slice(None), np.array(
            tapped.values_by_rank(call.src, call.splits[1], ranks)
        ) * call.first.itemsize
    if call.name == "scatter":
        return slice(None), whole // ranks
    if call.name in ("send", "gather"):
        return call.peer, whole
    if call.name in ("broadcast", "reduce"):
        return after, 0 if call.peer == (after if call.name == "broadcast" else rank) else whole
    pattern = tapped.PATTERNS[call.name]
    passes = 2 if pattern == ALL_REDUCE else _passes(pattern, call.group, call.first.device)
    return after, passes * (whole - whole // ranks)
