"""Which pieces of a tensor are each rank's, in the words that the library reads."""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

RUNS, ROWS, COLUMNS, MATRICES, SEGMENTS = range(5)

_HEAD = struct.Struct("6Q")


class Layout(NamedTuple):
    """cmd/libmxcomm/layout.go says what the fields mean for each kind."""

    shape: tuple[int, ...]
    kind: int
    sizes: Sequence[int]
    height: int = 0
    width: int = 0
    more: Sequence[int] = ()
    stride: int = 0
    exact: Sequence[int] = ()
    """The start and end of each range of values that no codec may round."""

    def words(self) -> bytes:
        _, kind, sizes, height, width, more, stride, exact = self
        try:
            head = _HEAD.pack(kind, height, width, stride, len(sizes), len(exact) >> 1)
            words = head + _packer(len(sizes))(*sizes)
            return words + _packer(len(exact) + len(more))(*exact, *more) if exact or more else words
        except struct.error:
            raise ValueError(
                f"mxcomm: sizes must be integers, none negative, not {[*sizes, *more]}"
            ) from None


@functools.lru_cache(maxsize=256)
def _packer(words: int) -> Callable[..., bytes]:
    return struct.Struct(f"{words}Q").pack


def per_rank(what: str, values: Sequence[int], ranks: int) -> tuple[Sequence[int], int]:
    """Checks the length of a caller's list of one size a rank, and returns it with its sum."""
    if len(values) != ranks:
        raise ValueError(f"mxcomm: {what} must be {ranks} sizes, but is {list(values)}")
    # The copy holds for backward too, whatever the caller does with its list.
    values = list(values if type(values[0]) is int else map(operator.index, values))
    return values, operator.index(sum(values))


def split(what: str, shape: tuple[int, ...], splits: Sequence[int] | None, ranks: int) -> Layout:
    """Splits along dimension 0, evenly if no splits are given."""
    if not shape:
        raise ValueError(f"mxcomm: the {what} has no dimension to split")
    if splits is None or len(splits) == 0:
        return _split_evenly(what, shape, ranks)
    splits, rows = per_rank(f"{what}_split_sizes", splits, ranks)
    if rows != shape[0]:
        raise ValueError(f"mxcomm: {what}_split_sizes sum to {rows}, but the {what} has {shape[0]} rows")
    if len(shape) == 1:
        return Layout(shape, RUNS, splits)
    return Layout(shape, ROWS, splits, 1 if len(shape) == 2 else math.prod(shape[1:-1]), shape[-1])


@functools.lru_cache(maxsize=256)
def _split_evenly(what: str, shape: tuple[int, ...], ranks: int) -> Layout:
    if shape[0] % ranks:
        raise ValueError(f"mxcomm: the {what}'s {shape[0]} rows do not divide among {ranks} ranks")
    return split(what, shape, [shape[0] // ranks] * ranks, ranks)


def in_rows_of(send: Layout, recv: Layout, rank: int) -> Layout:
    """Reads an output of another shape, as PyTorch allows, in rows of the input's width if that fits."""
    values = values_by_rank(recv)
    if not values[rank]:  # Nothing says that the peers' rows are as wide as this rank's.
        return recv
    if send.kind == RUNS:
        return Layout(recv.shape, RUNS, values)
    if not send.width or any(count % send.width for count in values):
        return recv
    return Layout(recv.shape, ROWS, [count // send.width for count in values], 1, send.width)


def pooled(batch: Sequence[int], dims: Sequence[int], rank: int, ranks: int) -> tuple[Layout, Layout]:
    """Returns the layouts of a rank's [sum(batch), dims[rank]] and of its [batch[rank], sum(dims)]."""
    (batch, rows), (dims, cols) = per_rank("batch", batch, ranks), per_rank("dims", dims, ranks)
    height, width = batch[rank], dims[rank]
    return Layout((rows, width), ROWS, batch, 1, width), Layout((height, cols), COLUMNS, dims, height)


def matrices(heights: Sequence[int], widths: Sequence[Sequence[int]]) -> Layout:
    """Lays matrices one after another: each rank has a list of widths, and `heights` has those of all."""
    flat = list(itertools.chain.from_iterable(widths))
    values = sum(map(operator.mul, heights, flat))
    return Layout((values,), MATRICES, list(map(len, widths)), more=[*heights, *flat])


def values_by_rank(layout: Layout) -> list[int]:
    """Counts each rank's values, for an exchange that is left to PyTorch."""
    _, kind, sizes, height, width, more, *_ = layout
    if kind == MATRICES:
        values = map(operator.mul, more, more[len(more) // 2 :])
        return [sum(itertools.islice(values, count)) for count in sizes]
    unit = {RUNS: 1, ROWS: height * width, COLUMNS: height}[kind]
    return [size * unit for size in sizes]
