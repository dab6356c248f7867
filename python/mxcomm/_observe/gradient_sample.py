"""Chooses the values of a buffer of gradients that stand for its parameters, alike on all ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.request import Part

RUN = 32
"""Values are taken in runs, since a codec's error follows the largest value of a group."""

_SHARE = 256  # One value in so many is taken, but of each parameter at least and at most so many runs:
_FEWEST, _MOST = 16, 128
_PRIME = 2**31 - 1


class Runs:
    """Runs of values from each parameter's piece in each rank's shard, and never from padding."""

    def __init__(self, shares: Sequence[Sequence[Part]], rank: int, device: torch.device) -> None:
        """With one share, it is the whole buffer, and `rank` is 0."""
        pieces = [part.values for share in shares for part in share]
        named = [bool(part.names and part.values) for share in shares for part in share]
        first = sum(map(len, shares[:rank]))
        self.names = [part.names[0] if part.names else "" for part in shares[rank]]
        self._offset = sum(pieces[:first])

        with torch.device("cpu"):
            values = torch.tensor(pieces)
            counts = (values // (_SHARE * RUN)).clamp(*(max(1, n // len(shares)) for n in (_FEWEST, _MOST)))
            counts = counts.minimum((values + RUN - 1) // RUN) * torch.tensor(named)
            piece = torch.repeat_interleave(counts)
            number = torch.arange(len(piece))
            slot = (values[piece] // counts[piece]).clamp(min=RUN)
            inside = (number - (counts.cumsum(0) - counts)[piece]) * slot
            starts, lengths = (
                (values.cumsum(0) - values)[piece] + inside,
                (values[piece] - inside).clamp(max=RUN),
            )
            table = torch.stack([starts, slot - RUN + 1, (number + 1) * 48271 % _PRIME, lengths])
            taken = torch.zeros_like(values).index_add_(0, piece, lengths)

        self.own = slice(int(counts[:first].sum()), int(counts[: first + len(self.names)].sum()))
        """The runs of this rank's shard. Each is of `names[owner]`, and a value stands for `weight`."""
        self.owners, self.weights = piece[self.own] - first, (values / taken)[piece[self.own]]
        self._table = table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table

    def take(self, buffer: Tensor, draw: int, only_own: bool) -> Tensor:
        """Returns a row of float32 for each run, filled with zeros. Each draw moves the runs elsewhere.

        Args:
            only_own: the buffer is this rank's shard.
        """
        starts, room, salts, lengths = self._table[:, self.own if only_own else slice(None), None]
        across = torch.arange(RUN, device=buffer.device)
        starts = starts + salts * (draw % _PRIME) % _PRIME % room - self._offset * only_own
        values = buffer.detach().reshape(-1)[starts + across.minimum(lengths - 1)]
        return values.float().masked_fill_(across >= lengths, 0)
