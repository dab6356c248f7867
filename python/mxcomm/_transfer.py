"""The two ways to carry out a plan: in chunks on gloo, and whole on any other backend."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _greeting, _memory
from ._channel import DATA_TAG, Channel
from ._plan import Messages, Part, Plan


def in_chunks(channel: Channel, plan: Plan, dst: Tensor, src: Tensor, step: int, factor: float) -> None:
    """Overlaps encoding, sending and decoding; gloo's own thread moves the bytes."""
    group, greetings = channel.group, channel.greetings
    filled = [size if size <= _greeting.ROOM else 0 for size in plan.send.sizes]
    for peer in channel.peers:
        if filled[peer]:
            plan.send.by_peer[peer].encode(src, greetings.outgoing[peer][: filled[peer]], step)
    agreed = channel.greet(plan.claim, filled)
    outgoing = _long_messages(plan.send, channel.peers, src.device)
    incoming = _long_messages(plan.recv, channel.peers[::-1], src.device)
    for _, part, data in outgoing[:1]:
        part.encode(src, data, step)
    # gloo aborts the process on a message that is too long, and is silent about one that is too short.
    agreed()

    # A peer sends a chunk once it hears of the receive, and that notice must not queue behind our data.
    arrivals = [group.recv([data], peer, DATA_TAG) for peer, _, data in incoming]
    departures = []
    for index, (peer, part, data) in enumerate(outgoing):
        if index:
            part.encode(src, data, step)
        departures.append(group.send([data], peer, DATA_TAG))

    own = plan.send.chunks[channel.rank]
    scratch = _memory.empty([max((part.size for part in own), default=0)], torch.uint8, src.device)
    for sent, received in zip(own, plan.recv.chunks[channel.rank], strict=True):
        data = scratch[: sent.size]
        sent.encode(src, data, step)
        received.decode(dst, data, factor)

    for peer in channel.peers:
        if 0 < (size := plan.recv.sizes[peer]) <= _greeting.ROOM:
            plan.recv.by_peer[peer].decode(dst, greetings.incoming[peer][:size], factor)
    for arrival, (_, part, data) in zip(arrivals, incoming, strict=True):
        arrival.wait()
        part.decode(dst, data, factor)
    for departure in departures:
        departure.wait()


def _long_messages(
    messages: Messages, peers: list[int], device: torch.device
) -> list[tuple[int, Part, Tensor]]:
    """Lists in turns the chunks of what does not fit in a greeting, each with its stretch of one buffer."""
    peers = [peer for peer in peers if messages.sizes[peer] > _greeting.ROOM]
    if not peers:
        return []
    turns = itertools.zip_longest(*(messages.chunks[peer] for peer in peers))
    chunks = [(peer, part) for turn in turns for peer, part in zip(peers, turn, strict=True) if part]
    _, stretches = _buffer([part for _, part in chunks], device)
    return [(peer, part, data) for (peer, part), data in zip(chunks, stretches, strict=True)]


def whole(channel: Channel, plan: Plan, dst: Tensor, src: Tensor, step: int, factor: float) -> None:
    """Encodes, exchanges and decodes; on a GPU it only enqueues, on the current stream."""
    agreed = channel.check(plan.claim, src.device)
    outgoing, stretches = _buffer(plan.send.fused, src.device)
    for part, data in zip(plan.send.fused, stretches, strict=True):
        part.encode(src, data, step)
    incoming, stretches = _buffer(plan.recv.fused, src.device)
    agreed()
    channel.group.alltoall_base(incoming, outgoing, plan.recv.sizes, plan.send.sizes).wait()
    for part, data in zip(plan.recv.fused, stretches, strict=True):
        part.decode(dst, data, factor)


def _buffer(parts: Sequence[Part], device: torch.device) -> tuple[Tensor, Sequence[Tensor]]:
    sizes = [part.size for part in parts]
    buffer = _memory.empty([sum(sizes)], torch.uint8, device)
    return buffer, [buffer] if len(sizes) == 1 else buffer.split_with_sizes(sizes)
