"""Moves a round whose lengths depend on the data through a backend that must know them first.

The lengths travel in a call of their own, and the host waits for that: for its stream, and for the peers.
"""

import collections
from typing import Any

import torch
from torch import Tensor

from .._compat import groups
from .._native.bases import LENGTH_BYTES, Lengths, within
from .._native.plan import FROM_ROOT, GATHER, Round, messages

# An all-gather pads every message to the longest. It may add an eighth and a little, since it is much
# quicker than sends and receives. Those serve where one rank's shard changes and another's is frozen.
_PADDING_SHARE, _PADDING_BYTES = 1 / 8, 4096
_ALIGN = 16

Batch = collections.deque[tuple[int, list[int]]]
"""For each coming round whose heads have been gathered: their size, and the length that each rank claims."""


def start(
    backend: Any, abilities: groups.Abilities, workspace: Tensor, round: Round, overlaps: bool, batch: Batch
) -> tuple[Any, Lengths]:
    """Starts the round, and returns what to wait for and its lengths."""
    if round.shape == GATHER:
        if round.sends:
            _gather_heads(backend, abilities, workspace, round, batch)
        return _gather(backend, abilities, workspace, round, overlaps, *batch.popleft())
    outgoing, incoming = workspace[round.outgoing], workspace[round.incoming]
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


def _all_gather(backend: Any, abilities: groups.Abilities, dst: Tensor, src: Tensor, async_op: bool) -> Any:
    if abilities.fake:  # No rank is at the other end. Each seems to send what this one does.
        own, in_place = src.view(torch.int64), 0 <= src.data_ptr() - dst.data_ptr() < len(dst)
        dst.view(torch.int64).view(-1, len(own)).copy_(own.clone() if in_place else own)
        return None
    return groups.all_gather_of(backend)(dst, src, groups.ALL_GATHER_OPTIONS[async_op])


def _gather_heads(
    backend: Any, abilities: groups.Abilities, workspace: Tensor, round: Round, batch: Batch
) -> None:
    (rounds, a, b), (_, start, end) = round.sends, round.receives
    heads, head = workspace[start:end], (b - a) // rounds
    groups.wait_for(_all_gather(backend, abilities, heads, workspace[a:b], False))
    # All of them go to the host. A kernel that picked out the lengths would wait for the model's to end.
    lengths = heads.cpu().view(torch.int32)[:: head // LENGTH_BYTES].tolist()
    batch.extend((head, lengths[index::rounds]) for index in range(rounds))


def _gather(
    backend: Any,
    abilities: groups.Abilities,
    workspace: Tensor,
    round: Round,
    overlaps: bool,
    head: int,
    claimed: list[int],
) -> tuple[Any, Lengths]:
    source, target, ranks, rank = round.outgoing.start, round.incoming.start, len(claimed), backend.rank()
    room = round.outgoing.stop - source
    lengths = [within(length, room) for length in claimed]
    stride, total = _aligned(max(lengths)), sum(lengths)
    own = lengths.pop(rank)
    if stride <= head:  # Where nothing has changed, as in backward or in frozen layers, the heads are all.
        return None, Lengths(own, lengths, sent=head)
    if ranks * stride - total <= _PADDING_SHARE * total + ranks * _PADDING_BYTES:
        spans = workspace[target : target + ranks * stride], workspace[source : source + stride]
        return _all_gather(backend, abilities, *spans, overlaps), Lengths(own, lengths, stride, head + stride)
    rooms = [(peer, slot) for peer, slot in enumerate(workspace[round.incoming].split(room)) if peer != rank]
    peers, known = [peer for peer, _ in rooms], Lengths(own, lengths, sent=head + own)
    return _in_pairs(backend, abilities, peers, workspace[round.outgoing], rooms, known)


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
