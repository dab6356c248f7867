"""Which pieces of its tensors a rank sends to and receives from each peer."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ._native import Piece

Sizes = tuple[int, ...]


class Side(NamedTuple):
    """A contiguous tensor's shape, and its pieces by peer. None of the pieces is empty."""

    shape: Sizes
    pieces: tuple[tuple[Piece, ...], ...]


class Layout(NamedTuple):
    send: Side
    recv: Side

    def reverse(self) -> "Layout":
        return Layout(self.recv, self.send)


def sizes(what: str, values: Iterable[int], ranks: int) -> Sizes:
    """Checks a caller's list of one size a rank."""
    result = tuple(map(operator.index, values))
    if len(result) != ranks or min(result) < 0:
        raise ValueError(f"mxcomm: {what} must be {ranks} sizes, none negative, but is {list(result)}")
    return result


def stacked(shape: Sizes, blocks: Iterable[Iterable[tuple[int, int]]]) -> Side:
    """Lays each peer's blocks of rows and columns one after another."""
    offset, by_peer = 0, []
    for peer_blocks in blocks:
        pieces = []
        for rows, cols in peer_blocks:
            if rows and cols:
                pieces.append(Piece(offset, rows, cols, cols))
                offset += rows * cols
        by_peer.append(tuple(pieces))
    return Side(shape, tuple(by_peer))


def split(what: str, shape: Sizes, splits: Sequence[int] | None, ranks: int) -> Side:
    """Splits along dimension 0, evenly if no splits are given."""
    if not shape:
        raise ValueError(f"mxcomm: the {what} has no dimension to split")
    if splits is None or len(splits) == 0:
        if shape[0] % ranks:
            raise ValueError(f"mxcomm: the {what}'s {shape[0]} rows do not divide among {ranks} ranks")
        splits = [shape[0] // ranks] * ranks
    counts = sizes(f"{what}_split_sizes", splits, ranks)
    if sum(counts) != shape[0]:
        raise ValueError(
            f"mxcomm: {what}_split_sizes sum to {sum(counts)}, but the {what} has {shape[0]} rows"
        )
    return _split(shape, counts)


@functools.lru_cache(maxsize=256)
def _split(shape: Sizes, counts: Sizes) -> Side:
    if len(shape) == 1:
        return stacked(shape, ([(1, count)] for count in counts))
    return stacked(shape, ([(count * math.prod(shape[1:-1]), shape[-1])] for count in counts))


@functools.lru_cache(maxsize=256)
def pooled(batch: Sizes, dims: Sizes, rank: int) -> Layout:
    """Turns a rank's [sum(batch), dims[rank]] into [batch[rank], sum(dims)]."""
    rows, width = batch[rank], sum(dims)
    columns = tuple(
        (Piece(start, rows, cols, width),) if rows and cols else ()
        for start, cols in zip(itertools.accumulate(dims, initial=0), dims, strict=False)
    )
    return Layout(_split((sum(batch), dims[rank]), batch), Side((rows, width), columns))


def widened(side: Side, stride: int) -> Side:
    """Moves a matrix's pieces to where they are if its rows lie `stride` values apart."""
    rows, cols = side.shape

    def move(piece: Piece) -> Piece:
        row, col = divmod(piece.offset, cols)
        return Piece(row * stride + col, piece.rows, piece.cols, stride)

    return Side(((rows - 1) * stride + cols,), tuple(tuple(map(move, pieces)) for pieces in side.pieces))
