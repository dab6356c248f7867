"""Shared memory between the ranks of a host, as cmd/libmxcomm/shared.go offers it."""

import array
import ctypes

import torch

from .choices import Answer, asking
from .library import Handle, check, library, take_text
from .plan import Plan

AGREE, RUN, BIND, ARRIVE, COMPUTE, DEPART = range(6)
FAILED, DONE, MISMATCH, LOST, CORRUPT = range(5)


class State(ctypes.Structure):
    """mxcomm_shared_state"""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("outgoing", "incoming", "in_place", "outcome", "peer")),
        ("seconds", ctypes.c_double),
    ]


class SharedMemory(Handle):
    """The windows of this rank's host, for one call at a time. With no other rank there, `handle` is 0."""

    batch = 1  # Peers learn from its release that this rank has left.

    def __init__(self, route: str, rank: int, ranks: int, lag: int, answer: Answer) -> None:
        """Takes the lag of the link between hosts. All ranks call it together."""
        out = array.array("q", bytes(8 * (3 + ranks)))
        start, threads = out.buffer_info()[0], torch.get_num_threads()
        with asking(answer) as ask:
            check(library().mxcomm_shared(route.encode(), rank, ranks, lag, threads, ask, start, start + 24))
        self.handle, self.cell, self.lag, *flags = out
        self.members = frozenset(peer for peer, flag in enumerate(flags) if flag)
        self.state = State()
        self._state = ctypes.addressof(self.state)

    def do(self, plan: Plan, action: int, step: int, memory: bytes | None) -> str:
        """Returns why the state's outcome is not DONE."""
        failure = library().mxcomm_shared_do(self.handle, plan.handle, action, step, memory, self._state)
        return take_text(failure) if failure else ""

    def hang_up(self) -> None:
        if self.handle:
            library().mxcomm_shared_hang_up(self.handle)
