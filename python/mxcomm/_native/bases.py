"""The bases of the codec delta, as cmd/libmxcomm/bases.go offers them."""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import tensors
from .choices import Answer, Choice, asking
from .library import Handle, check, library
from .plan import Plan

LENGTH_BYTES = 4
"""The size of the length with which a message starts."""

_ASSERTS, _LENGTHS, _ARRIVALS = 0, 1, 5  # words of mxcomm_bases_state


class Lengths(NamedTuple):
    """What a link has learnt of a round that varies; bases.Lengths in Go describes the fields."""

    own: int
    arrivals: Sequence[int]
    stride: int = 0
    sent: int = 0
    """Is 0 if just the message has travelled."""


def within(length: int, room: int) -> int:
    """Returns how much of a message travels. The decoder refuses a damaged length, and names the rank."""
    return min(max(length, LENGTH_BYTES), room)


def length_at(address: int, room: int) -> int:
    """Is `within` for a message in host memory."""
    return within(ctypes.c_uint32.from_address(address).value, room)


def length_of_change(values: Tensor, base: Tensor) -> int:
    """Returns the bytes that delta sends for packed values in host memory. The base then holds the values."""
    length, pointers = ctypes.c_int64(), (values.data_ptr(), base.data_ptr())
    dtype = tensors.dtype_code(values.dtype)
    check(library().mxcomm_delta_length(*pointers, values.numel(), dtype, ctypes.byref(length)))
    return length.value


class Budget(Choice):
    """A cap on the bases of all groups that share it."""

    def __init__(self, limit: int | None, shares: int) -> None:
        """Takes one share of so many bytes, or by default of a quarter of the host's available memory."""
        make = functools.partial(library().mxcomm_budget, -1 if limit is None else limit, shares)
        super().__init__(make, RuntimeError)

    def used(self, peak: bool = False) -> int:
        return library().mxcomm_budget_used(self.handle, peak)  # type: ignore[no-any-return]


class Bases(Handle):
    """One group's bases for the tensors of one device."""

    batch = 1  # They are large.

    def __init__(self, budget: Budget, device: torch.device, on_gpu: bool, ranks: int) -> None:
        self._state, self._counts = (array.array("q", bytes(8 * n)) for n in (_ARRIVALS + ranks, 3))
        handle, state = ctypes.c_uint64(), self._state.buffer_info()[0]
        check(
            library().mxcomm_bases(
                budget.handle, *tensors.locate(device), on_gpu, state, ctypes.byref(handle)
            )
        )
        self.handle = handle.value

    def lend(self, plan: Plan, key: int, values: Tensor | None, asserts: bool, poll: Answer) -> None:
        """Chooses the bases for a call, by a key or by packed values on the host. It is collective."""
        self._state[_ASSERTS] = asserts
        self.arrived(Lengths(0, ()))
        sample = (0, 0) if values is None else (values.data_ptr(), values.numel())
        with asking(poll) as ask:
            check(library().mxcomm_bases_lend(self.handle, plan.handle, key, *sample, ask))

    def arrived(self, lengths: Lengths) -> None:
        own, arrivals, stride, sent = lengths
        words = array.array("q", [stride, own, sent or own, len(arrivals), *arrivals])
        self._state[_LENGTHS : _LENGTHS + len(words)] = words

    def sent(self) -> Sequence[int]:
        """Returns the latest call's encoded bytes, those between domains, and the bytes that had no base."""
        library().mxcomm_bases_sent(self.handle, self._counts.buffer_info()[0])
        return self._counts
