"""Turns a layout and a choice of codecs into the encode and decode calls of one exchange."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _agreement, _channel, _native
from ._channel import CodecChoice
from ._layout import Layout
from ._native import Piece
from ._settings import Settings
from ._stats import LOSSLESS

# A message's first chunk is small, so that the link is idle only briefly. The next ones double twice,
# because each costs several system calls and thread switches.
CHUNK_VALUES = 1 << 19

RAW = "raw"  # Stands for a codec where the type is not one that the kernels read.


class Part(NamedTuple):
    """Pieces that one call encodes or decodes."""

    codec: str
    pieces: Sequence[Piece]
    size: int  # encoded bytes

    def encode(self, src: Tensor, out: Tensor, step: int) -> None:
        if self.codec != RAW:
            _native.encode_pieces(self.codec, src, self.pieces, out, step=step)
            return
        for values, wire in self._pairs(src, out):
            wire.data.copy_(values.data)

    def decode(self, dst: Tensor, data: Tensor, factor: float) -> None:
        if self.codec != RAW:
            _native.decode_pieces(self.codec, dst, data, self.pieces, factor=factor)
            return
        with torch.inference_mode():  # The caller's mode does not reach the worker's thread.
            for values, wire in self._pairs(dst, data):
                values.copy_(wire if factor == 1 else wire * factor)

    def _pairs(self, tensor: Tensor, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        blocks = data.view(tensor.dtype).split([piece.rows * piece.cols for piece in self.pieces])
        for piece, block in zip(self.pieces, blocks, strict=True):
            yield _native.view(tensor, piece), block.view(piece.rows, piece.cols)


@dataclasses.dataclass(frozen=True)
class Messages:
    """All that a rank sends, or all that it receives."""

    by_peer: Sequence[Part]
    dtype: torch.dtype

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [message.size for message in self.by_peer]

    @functools.cached_property
    def fused(self) -> list[Part]:
        """The fewest calls that cover all peers, in their order."""
        filled = (message for message in self.by_peer if message.pieces)
        return [
            _part(codec, [piece for message in run for piece in message.pieces], self.dtype)
            for codec, run in itertools.groupby(filled, lambda message: message.codec)
        ]

    @functools.cached_property
    def chunks(self) -> list[list[Part]]:
        """Each peer's message in chunks, which depend on its shapes alone and so match at both ends."""
        return [[_part(m.codec, pieces, self.dtype) for pieces in _chunks(m)] for m in self.by_peer]


@dataclasses.dataclass(frozen=True)
class Plan:
    send: Messages
    recv: Messages
    claim: _agreement.Claim
    # For the statistics: what goes to other ranks, and the codec of most of it.
    codec: str
    pieces: Sequence[Piece]
    raw_bytes: int
    encoded_bytes: int


@functools.lru_cache(maxsize=256)
def plan(
    name: str,
    layout: Layout,
    rank: int,
    dtype: torch.dtype,
    codec: str,
    choose: CodecChoice,
    settings: Settings,
    earlier_calls: int,
) -> Plan:
    def message(src: int, dst: int, pieces: Sequence[Piece]) -> Part:
        values = _values(pieces)
        chosen = "none"
        if values and dtype.itemsize > 1 and (dtype.is_floating_point or dtype.is_complex):  # noqa: SIM102
            if settings.compresses(earlier_calls, values * dtype.itemsize):
                chosen = choose(src, dst, values, pieces[0].cols)
        # "none" is float32, which would double a 16-bit tensor.
        return _part(LOSSLESS.get(dtype, RAW) if chosen == "none" else chosen, pieces, dtype)

    send = [message(rank, peer, pieces) for peer, pieces in enumerate(layout.send.pieces)]
    recv = [message(peer, rank, pieces) for peer, pieces in enumerate(layout.recv.pieces)]
    facts = {"collective": name, "codec": codec, "dtype": dtype} | _channel.shared_settings(settings)
    remote = send[:rank] + send[rank + 1 :]
    pieces = [piece for m in remote for piece in m.pieces]
    return Plan(
        Messages(send, dtype),
        Messages(recv, dtype),
        _agreement.claim(rank, facts, [_describe(m) for m in send], [_describe(m) for m in recv]),
        max(remote or send, key=lambda m: _values(m.pieces)).codec,
        pieces if remote else send[0].pieces,
        _values(pieces) * dtype.itemsize,
        sum(m.size for m in remote),
    )


def _values(pieces: Sequence[Piece]) -> int:
    return sum(piece.rows * piece.cols for piece in pieces)


def _part(codec: str, pieces: Sequence[Piece], dtype: torch.dtype) -> Part:
    if codec == RAW:
        return Part(codec, pieces, _values(pieces) * dtype.itemsize)
    size = _native.describe(codec).size
    return Part(codec, pieces, sum(size(piece.rows, piece.cols) for piece in pieces))


def _describe(message: Part) -> str:
    shapes = " + ".join(f"{piece.rows}x{piece.cols}" for piece in message.pieces)
    return f"{shapes} values as {message.codec}" if shapes else "nothing"


def _chunks(message: Part) -> Iterator[list[Piece]]:
    group = 1 if message.codec == RAW else _native.describe(message.codec).group
    left = list(reversed(message.pieces))
    limit = CHUNK_VALUES
    while left:
        chunk, room = [], limit
        while left and left[-1].rows * left[-1].cols <= room:
            chunk.append(left.pop())
            room -= chunk[-1].rows * chunk[-1].cols
        if left and room > limit // 2:
            head, *rest = _cut(left.pop(), room, group)
            chunk.append(head)
            left += [piece for piece in reversed(rest) if piece.rows and piece.cols]
        yield chunk
        limit = min(2 * limit, 4 * CHUNK_VALUES)


def _cut(piece: Piece, values: int, group: int) -> list[Piece]:
    """Cuts about this many values off a piece: whole rows if possible, and else whole groups."""
    offset, rows, cols, stride = piece
    height = max(values // cols, 1)
    width = min(values + -values % group, cols) if group else cols
    return [
        Piece(offset, height, width, stride),
        Piece(offset + width, height, cols - width, stride),
        Piece(offset + height * stride, rows - height, cols, stride),
    ]
