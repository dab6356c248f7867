"""Reduces and gathers buffers of many parameters, some of which may have to stay exact.

Each parameter starts a new group, or a large one would wipe out a small neighbour. The exact ones follow in a
second call, packed together, and overwrite their rounded copies.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.fsdp import Shard
from .._core import call
from .._core.group import Group
from .._core.kind import Collective
from .._native import layout, tensors
from .._native.layout import ROWS, RUNS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE

EXACT = ".exact"
"""Ends the name of the second call."""


class Part(NamedTuple):
    values: int
    exact: bool = False


Shares = tuple[tuple[Part, ...], ...]
"""The parts of each rank's shard, or one list that holds for all. For an all-reduce, those of the buffer."""


def shares_of(shards: Sequence[Sequence[Shard]], exact: Callable[[Shard], bool], gathers: bool) -> Shares:
    """Norms and biases are few, and sensitive, so they are gathered exactly."""

    def part(shard: Shard) -> Part:
        vector = gathers and shard.name is not None and shard.dims < 2
        return Part(shard.values, exact(shard) or vector)

    return tuple(tuple(map(part, share)) for share in shards)


def all_exact(shares: Shares) -> bool:
    return all(part.exact for share in shares for part in share)


def layout_of(pattern: int, shares: Shares, group: Group) -> Layout:
    return _cut(pattern, shares, group.rank, group.size).rounded


def prepare(
    group: Group, what: Collective, shares: Shares, dst: Tensor, src: Tensor, **options: Any
) -> call.Prepared:
    """Takes the options of `call.prepare`. `dst` is contiguous."""
    cut = _cut(what.pattern, shares, group.rank, group.size)
    if cut.shard != {min(dst.numel(), src.numel())}:
        raise RuntimeError(
            f"mxcomm does not know how PyTorch {torch.__version__} fills the buffers of {what.name}"
        )
    first = call.prepare(group, what, cut.rounded, cut.rounded, dst, src, **options)
    if cut.exact is None:
        return first
    sources, targets = cut.src.of(tensors.packed(src)), cut.dst.of(dst)
    packed = torch.cat(sources, 1).view(-1) if sources else src.new_empty(0)
    arrived = packed if what.pattern >= ALL_REDUCE else src.new_empty(sum(map(Tensor.numel, targets)))
    exact = Collective(what.name + EXACT, what.pattern, "none", what.factor)
    again = {name: options[name] for name in ("step", "forward") if name in options}
    second = call.prepare(group, exact, cut.exact, cut.exact, arrived, packed, vouched=True, **again)

    def unpack() -> None:
        widths = [target.shape[1] for target in targets]
        for target, values in zip(targets, arrived.view(cut.dst.rows, -1).split(widths, 1), strict=True):
            target.copy_(values)

    return call.chain([first, second], unpack if targets else lambda: None)


class _Columns(NamedTuple):
    """Where the exact values lie, in a tensor that is seen as so many rows."""

    rows: int
    spans: list[tuple[int, int]]

    def of(self, tensor: Tensor) -> list[Tensor]:
        matrix = tensor.data.view(self.rows, -1)  # PyTorch's collectives do not count as a change either.
        return [matrix[:, start:end] for start, end in self.spans]


class _Cut(NamedTuple):
    shard: set[int]  # the shares' lengths
    rounded: Layout
    exact: Layout | None
    dst: _Columns
    src: _Columns


@functools.lru_cache(maxsize=4096)
def _cut(pattern: int, shares: Shares, rank: int, ranks: int) -> _Cut:
    widths = [[part.values for part in share] for share in shares]
    counts = [sum(part.values for part in share if part.exact) for share in shares]
    own = whole = _Columns(1, _spans(shares[rank % len(shares)]))
    if pattern >= ALL_REDUCE:
        rounded = Layout((), SEGMENTS, widths[0], more=[0] * len(widths[0]))
        exact = Layout((), SEGMENTS, counts, more=[0])
    elif len(shares) == 1:
        rounded, exact = (
            Layout((), ROWS, [1] * ranks, 1, sum(widths[0]), widths[0]),
            Layout((), RUNS, counts * ranks),
        )
        whole = own._replace(rows=ranks)
    else:
        rounded, exact = layout.matrices([1] * sum(map(len, widths)), widths), Layout((), RUNS, counts)
        whole = _Columns(1, _spans(itertools.chain.from_iterable(shares)))
    sides = (whole, own) if pattern == ALL_GATHER else (own, whole)
    return _Cut(set(map(sum, widths)), rounded, exact if any(counts) else None, *sides)


def _spans(parts: Iterable[Part]) -> list[tuple[int, int]]:
    spans, start = [], 0
    for exact, run in itertools.groupby(parts, lambda part: part.exact):
        end = start + sum(part.values for part in run)
        if exact and end > start:
            spans.append((start, end))
        start = end
    return spans
