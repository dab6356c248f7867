"""Moves a reduction's chunks, so that encoding, sending and decoding overlap.

A reduce-scatter sends each shard to its owner, who decodes all ranks' copies into one float32 sum. An
all-gather spreads the encoded shards. An all-reduce spreads each chunk as soon as it is summed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _memory, _native
from ._channel import DATA_TAG, Channel
from ._reduce_layout import Chunk

# PyTorch 2.13 renamed these, and warns of the old names.
stock_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
stock_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Rest = Callable[[], None]
"""What remains of a call once its source is on the way."""


class Residual(NamedTuple):
    """What rounding has left out of a source so far, and the change of loss scale since."""

    values: Tensor | None = None
    factor: float = 1.0


class _Hop:
    """One chunk's way to its owners or from them: fill `outgoing`, `start`, then `arrive`."""

    def __init__(self, channel: Channel, chunk: Chunk, spreads: bool, tag: int, device: torch.device) -> None:
        self.chunk = chunk
        self._channel, self._spreads, self._tag = channel, spreads, tag
        own = [chunk.sizes[channel.rank]] * channel.size
        self._sent, self._received = (own, list(chunk.sizes)) if spreads else (list(chunk.sizes), own)
        self._works: list[dist.Work] = []
        self._prepare(device)

    def _prepare(self, device: torch.device) -> None:
        if self._spreads:
            # A backend's all-gather takes one size from all ranks, so short parts travel in wider slots.
            self._incoming = _bytes(max(self._received) * self._channel.size, device)
            self._slots = self._incoming.chunk(self._channel.size)
            self.outgoing = self._slots[self._channel.rank][: self._sent[0]]
        else:
            self._incoming = _bytes(sum(self._received), device)
            self.outgoing = _bytes(sum(self._sent), device)

    def start(self) -> None:
        group = self._channel.group
        if self._spreads:
            work = stock_all_gather(self._incoming, self._slots[self._channel.rank], group, async_op=True)
        else:
            work = group.alltoall_base(self._incoming, self.outgoing, self._received, self._sent)
        self._works.append(work)

    def arrive(self) -> Tensor:
        """Returns all ranks' bytes, back to back."""
        for work in self._works:
            work.wait()
        if not self._spreads:
            return self._incoming
        sizes, slot = self._received, max(self._received)
        if all(size == slot or not after for size, after in itertools.pairwise(sizes)):
            return self._incoming[: sum(sizes)]
        return torch.cat([data[:size] for data, size in zip(self._slots, sizes, strict=True)])

    def finish(self) -> None:
        """Waits until the peers no longer need `outgoing`."""


class _TaggedHop(_Hop):
    """A hop as gloo's tagged messages, which a thread may send while the caller goes on to collectives."""

    def _prepare(self, device: torch.device) -> None:
        channel = self._channel
        self._incoming = _bytes(sum(self._received), device)
        self._slots = self._incoming.split_with_sizes(self._received)
        self.outgoing = self._slots[channel.rank] if self._spreads else _bytes(sum(self._sent), device)
        # A peer sends only once it hears of the receive, and that notice must not queue behind our data.
        self._works = [
            channel.group.recv([self._slots[peer]], peer, self._tag)
            for peer in channel.peers
            if self._received[peer]
        ]

    def start(self) -> None:
        channel = self._channel
        parts = (
            [self.outgoing] * channel.size if self._spreads else self.outgoing.split_with_sizes(self._sent)
        )
        self._departures = [
            channel.group.send([parts[peer]], peer, self._tag) for peer in channel.peers if self._sent[peer]
        ]
        if not self._spreads:
            self._slots[channel.rank].copy_(parts[channel.rank])

    def arrive(self) -> Tensor:
        for work in self._works:
            work.wait()
        return self._incoming

    def finish(self) -> None:
        for work in self._departures:
            work.wait()


def _bytes(size: int, device: torch.device) -> Tensor:
    return _memory.empty([size], torch.uint8, device)


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One call. On a GPU its methods only enqueue, on the current stream.

    All of `src` is encoded before any of `dst` is written, so the two may overlap in any way.
    """

    channel: Channel
    chunks: Sequence[Chunk]
    codec: str
    calls: int
    """Earlier calls, which vary the draws of a seeded stochastic codec."""
    trails: bool
    """Whether the rest runs on the second thread, while the channel's worker starts later calls."""

    def reduce_scatter(self, dst: Tensor, src: Tensor, factor: float, residual: Residual) -> Rest:
        scatters = self._hops(False, src.device)
        self._scatter(scatters, src, residual)

        def rest() -> None:
            for hop in scatters:
                self._sum(hop, dst, factor)
            _finish(scatters)

        return rest

    def all_gather(self, dst: Tensor, src: Tensor, factor: float) -> Rest:
        gathers = self._hops(True, src.device)
        for hop in gathers:
            self._spread(hop, src, None)
        return lambda: self._collect(gathers, dst, factor)

    def all_reduce(self, tensor: Tensor, own: slice, factor: float, residual: Residual) -> Rest:
        """Reduces a flat tensor in place; `own` is the range that holds this rank's shard."""
        scatters, gathers = self._hops(False, tensor.device), self._hops(True, tensor.device)
        self._scatter(scatters, tensor, residual)
        # The owner puts its residual through the second rounding too, so that one residual serves both.
        # The sum must then be in the source's units, and the factor waits for the last decode.
        early, late = (factor, 1.0) if residual.values is None else (1.0, factor)
        kept = None if residual.values is None else residual.values[own]

        def rest() -> None:
            total = tensor[own]
            if total.dtype is not torch.float32:  # The sum would be rounded a third time.
                total = _memory.empty(total.shape, torch.float32, total.device)
            for scatter, gather in zip(scatters, gathers, strict=True):
                self._sum(scatter, total, early)
                self._spread(gather, total, kept)
            self._collect(gathers, tensor, late)
            _finish(scatters)

        return rest

    def sent_bytes(self, spreads: bool, device: torch.device) -> int:
        """Returns what this rank sends to the others in one half of a reduction."""
        rank, peers = self.channel.rank, self.channel.size - 1
        if not spreads:
            return sum(sum(chunk.sizes) - chunk.sizes[rank] for chunk in self.chunks)
        tagged = self.channel.is_tagged(device)
        return peers * sum(chunk.sizes[rank] if tagged else max(chunk.sizes) for chunk in self.chunks)

    def _hops(self, spreads: bool, device: torch.device) -> list[_Hop]:
        kind = _TaggedHop if self.channel.is_tagged(device) else _Hop
        # Messages of one tag match in order, so each thread that sends needs its own.
        tag = DATA_TAG + (spreads and self.trails)
        return [kind(self.channel, chunk, spreads, tag, device) for chunk in self.chunks]

    def _step(self, spreads: bool) -> int:
        return (self.calls * self.channel.size + self.channel.rank) * 2 + spreads

    def _scatter(self, hops: Iterable[_Hop], src: Tensor, residual: Residual) -> None:
        for hop in hops:
            _native.encode_pieces(
                self.codec,
                src,
                hop.chunk.pieces,
                hop.outgoing,
                step=self._step(False),
                residual=residual.values,
                residual_factor=residual.factor,
            )
            hop.start()

    def _sum(self, hop: _Hop, dst: Tensor, factor: float) -> None:
        data = hop.arrive()
        if own := hop.chunk.own:
            _native.decode_pieces(self.codec, dst, data, own, factor=factor, terms=self.channel.size)

    def _spread(self, hop: _Hop, src: Tensor, residual: Tensor | None) -> None:
        if own := hop.chunk.own:
            _native.encode_pieces(
                self.codec, src, own, hop.outgoing, step=self._step(True), residual=residual
            )
        hop.start()

    def _collect(self, hops: Sequence[_Hop], dst: Tensor, factor: float) -> None:
        for hop in hops:
            _native.decode_pieces(self.codec, dst, hop.arrive(), hop.chunk.pieces, factor=factor)
        _finish(hops)


def _finish(hops: Iterable[_Hop]) -> None:
    for hop in hops:
        hop.finish()
