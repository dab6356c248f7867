"""Which values of a reduction each rank owns, and in which chunks they travel."""

import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from . import _native
from ._native import Piece

Pieces = tuple[Piece, ...]
Shards = tuple[Pieces, ...]
"""For each rank, the pieces of the whole tensor that it owns."""

_LARGEST_GROUP = 4096
"""Every codec's group divides this, so a cut at a multiple of it never splits a group."""


class Segment(NamedTuple):
    """A named run of values, such as one parameter's gradient in a bucket."""

    name: str
    values: int


class Chunk(NamedTuple):
    """What travels in one exchange: a part of every rank's shard."""

    pieces: Pieces
    """All ranks' parts, in rank order."""
    sizes: tuple[int, ...]
    """The encoded bytes of each rank's part."""
    own: Pieces
    """This rank's part, with offsets from the start of its shard."""


def run(offset: int, values: int) -> Piece:
    """Return the piece for consecutive values."""
    return Piece(offset, 1, values, values)


def count(pieces: Sequence[Piece]) -> int:
    """Return the number of values in pieces."""
    return sum(p.rows * p.cols for p in pieces)


def span(pieces: Pieces) -> slice:
    """Return the range of the tensor that holds pieces, which are in rising order."""
    if not pieces:
        return slice(0, 0)
    last = pieces[-1]
    return slice(pieces[0].offset, last.offset + (last.rows - 1) * last.stride + last.cols)


def equal_shards(values: int, world: int) -> Shards:
    """Give each rank the same number of values, as a reduce-scatter or an all-gather does."""
    return tuple((run(rank * values, values),) if values else () for rank in range(world))


@functools.lru_cache(maxsize=1024)
def balanced_shards(segments: tuple[Segment, ...], world: int, codec: str) -> Shards:
    """Give each rank one stretch of the tensor. Every segment starts a new group."""
    group = _native.describe(codec).group
    runs: list[Piece] = []
    offset = 0
    for segment in segments:
        if runs and group and runs[-1].cols % group == 0:
            runs[-1] = run(runs[-1].offset, runs[-1].cols + segment.values)
        else:
            runs.append(run(offset, segment.values))
        offset += segment.values
    unit = group or 1
    units = sum(_ceil(p.cols, unit) for p in runs)
    shards = _cut(runs, _ceil(units, world) * unit, unit)
    return (*shards, *[()] * (world - len(shards)))


@functools.lru_cache(maxsize=1024)
def pinned_shards(segments: tuple[Segment, ...], world: int) -> Shards:
    """Spread each segment over the ranks by its name and size alone.

    Under error feedback the owner of a value keeps the error of its sum. Owners that do not
    depend on a segment's neighbours make results independent of how DDP fills its buckets,
    which differs between a resumed run and one that never stopped.
    """
    shards: list[list[Piece]] = [[] for _ in range(world)]
    offset = 0
    for name, values in segments:
        share = _ceil(values, world * _LARGEST_GROUP) * _LARGEST_GROUP
        first = zlib.crc32(name.encode())
        for index, part in enumerate(_cut([run(offset, values)], share, _LARGEST_GROUP)):
            shards[(first + index) % world].extend(part)
        offset += values
    return tuple(map(tuple, shards))


@functools.lru_cache(maxsize=1024)
def chunks(shards: Shards, rank: int, codec: str, limit: int) -> tuple[Chunk, ...]:
    """Cut every shard into parts of about limit values."""
    form = _native.describe(codec)
    parts = [_cut(shard, limit, form.group) for shard in shards]
    start = span(shards[rank]).start
    result = []
    for index in range(max(map(len, parts))):
        by_rank = [part[index] if index < len(part) else () for part in parts]
        sizes = (sum(form.size(p.rows, p.cols) for p in ps) for ps in by_rank)
        own = (p._replace(offset=p.offset - start) for p in by_rank[rank])
        result.append(Chunk(tuple(p for ps in by_rank for p in ps), tuple(sizes), tuple(own)))
    return tuple(result)


def _cut(pieces: Sequence[Piece], limit: int, group: int) -> list[Pieces]:
    """Deal pieces into lists of limit values, fill included.

    Cuts fall between rows and, unless group is 0, between the groups of a single row.
    """
    lists: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        while piece.rows and piece.cols:
            if room <= 0:
                lists.append([])
                room = limit
            offset, rows, cols, stride = piece
            if rows == 1 and group:
                head = run(offset, min(cols, _ceil(room, group) * group))
                piece = run(offset + head.cols, cols - head.cols)
            else:
                head = Piece(offset, min(rows, _ceil(room, cols)), cols, stride)
                piece = Piece(offset + head.rows * stride, rows - head.rows, cols, stride)
            lists[-1].append(head)
            room -= head.rows * (_ceil(head.cols, group) * group if group else head.cols)
    return [tuple(part) for part in lists]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
