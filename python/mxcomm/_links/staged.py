"""Lets a link that moves host memory take a GPU's bytes."""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

from .._native.bases import LENGTH_BYTES, Lengths, length_at
from .._native.plan import Plan, Round, messages
from .link import Transfer


class StagedTransfer(Transfer):
    """Keeps copies of the workspace in host memory, on which it opens the link's own transfer."""

    def __init__(
        self, plan: Plan, open: Callable[[Tensor, Tensor], Transfer], outgoing: Tensor, incoming: Tensor
    ) -> None:
        super().__init__(plan, incoming.data_ptr())
        self._source, self._destination = outgoing, incoming
        self._outgoing = torch.empty_like(outgoing, device="cpu", pin_memory=outgoing.is_cuda)
        self._incoming = torch.empty_like(incoming, device="cpu", pin_memory=outgoing.is_cuda)
        self._inner = open(self._outgoing, self._incoming)
        self._started: collections.deque[tuple[Round, int]] = collections.deque()

    def agree(self) -> None:
        self._inner.agree()

    def take_as_agreed(self) -> None:
        self._inner.take_as_agreed()

    def start(self, step: int) -> None:
        round = self.steps[step][2]
        assert round is not None
        length = 0
        for a, b in {(a, b) for _, a, b in messages(round.sends)}:
            length = b - a
            if round.varies:
                self._outgoing[a : a + LENGTH_BYTES].copy_(self._source[a : a + LENGTH_BYTES])
                length = length_at(self._outgoing.data_ptr() + a, length)
            self._outgoing[a : a + length].copy_(self._source[a : a + length])
        self._started.append((round, length))
        self._inner.start(step)

    def wait(self, step: int) -> None:
        self._inner.wait(step)
        self.interruption = self._inner.interruption
        (round, own), lengths = self._started.popleft(), []
        for _, a, b in messages(round.receives):
            lengths.append(
                length := length_at(self._incoming.data_ptr() + a, b - a) if round.varies else b - a
            )
            self._destination[a : a + length].copy_(self._incoming[a : a + length])
        if round.varies:
            self.tell_lengths(Lengths(own, lengths))
