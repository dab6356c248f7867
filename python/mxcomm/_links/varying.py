"""Moves a round whose lengths depend on the data through a backend that must know them first.

The lengths travel in a call of their own, and the host waits for that: for its stream, and for the peers.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat import groups
from .._native.bases import LENGTH_BYTES, Lengths, unchanged_length, within
from .._native.plan import FROM_ROOT, GATHER, Round, messages

# An all-gather pads every message to the longest. It may add an eighth and a little, since it is much
# quicker than sends and receives. Those serve where one rank's shard changes and another's is frozen.
_PADDING_SHARE, _PADDING_BYTES = 1 / 8, 4096
_ALIGN = 16


def start(
    backend: Any, abilities: groups.Abilities, workspace: Tensor, round: Round, overlaps: bool
) -> tuple[Any, Lengths]:
    """Starts the round, and returns what to wait for and its lengths."""
    outgoing, incoming = workspace[round.outgoing], workspace[round.incoming]
    if round.shape == GATHER:
        return _gather(backend, abilities, outgoing, incoming, overlaps)
    if round.shape == FROM_ROOT:
        (root,), sends = round.sends, len(outgoing) > 0
        room = outgoing if sends else incoming
        groups.wait_for(groups.broadcast(backend, room[:LENGTH_BYTES], root, False))
        (length,) = _read(room[:LENGTH_BYTES], len(room))
        work = groups.broadcast(backend, room[:length], root, overlaps)
        return work, Lengths(length, []) if sends else Lengths(0, [length])

    receivers, rooms = round.sends[::3], [(peer, workspace[a:b]) for peer, a, b in messages(round.receives)]
    if not (receivers or rooms):
        return None, Lengths(0, [])
    own, heads = outgoing[:LENGTH_BYTES], [(peer, room[:LENGTH_BYTES]) for peer, room in rooms]
    groups.wait_for(groups.post(backend, abilities, [(peer, own) for peer in receivers], heads))
    lengths = _read(torch.cat([own, *(head for _, head in heads)]), len(rooms[0][1] if rooms else outgoing))
    length = lengths.pop(0) if receivers else 0
    return _in_pairs(backend, abilities, receivers, outgoing, rooms, Lengths(length, lengths))


def _gather(
    backend: Any, abilities: groups.Abilities, outgoing: Tensor, incoming: Tensor, overlaps: bool
) -> tuple[Any, Lengths]:
    room, rank = len(outgoing), backend.rank()
    ranks = len(incoming) // room

    def gather(count: int, async_op: bool) -> Any:
        if abilities.fake:  # No rank is at the other end. Each seems to send what this one does.
            incoming[: ranks * count].view(ranks, count).copy_(outgoing[:count])
            return None
        options = groups.ALL_GATHER_OPTIONS[async_op]
        return groups.all_gather_of(backend)(incoming[: ranks * count], outgoing[:count], options)

    # Where nothing has changed, as in backward or in frozen layers, the first call carries the whole message.
    head = min(room, _aligned(unchanged_length(room)))
    groups.wait_for(gather(head, False))
    lengths = _read(incoming[: ranks * head].view(ranks, head)[:, :LENGTH_BYTES], room)
    stride, total = _aligned(max(lengths)), sum(lengths)
    own = lengths.pop(rank)
    if stride <= head:
        return None, Lengths(own, lengths, head)
    if ranks * stride - total <= _PADDING_SHARE * total + ranks * _PADDING_BYTES:
        return gather(stride, overlaps), Lengths(own, lengths, stride, head)
    rooms = [(peer, slot) for peer, slot in enumerate(incoming.split(room)) if peer != rank]
    peers = [peer for peer, _ in rooms]
    return _in_pairs(backend, abilities, peers, outgoing, rooms, Lengths(own, lengths, 0, head))


def _aligned(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN


def _in_pairs(
    backend: Any,
    abilities: groups.Abilities,
    receivers: list[int],
    outgoing: Tensor,
    rooms: list[tuple[int, Tensor]],
    lengths: Lengths,
) -> tuple[Any, Lengths]:
    own = outgoing[: lengths.own]
    inbox = [(peer, room[:length]) for (peer, room), length in zip(rooms, lengths.arrivals, strict=True)]
    return groups.post(backend, abilities, [(peer, own) for peer in receivers], inbox), lengths


def _read(heads: Tensor, room: int) -> list[int]:
    return [within(length, room) for length in heads.view(torch.int32).flatten().tolist()]
