"""Plans, which the library makes and whose kernels it runs. cmd/libmxcomm/engine.h is the interface."""

import array
import ctypes
import functools
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from . import tensors
from .library import Handle, check, library, take_text

EXCHANGE, POOLED, REDUCE_SCATTER, ALL_GATHER, ALL_REDUCE, BUCKET, BROADCAST = range(7)
STOCK_NAMES = (
    "all_to_all",
    "all_to_all",
    "reduce_scatter",
    "all_gather",
    "all_reduce",
    "all_reduce",
    "broadcast",
)
"""The call of PyTorch's for which each of those patterns stands."""
PAIRS, ALL_TO_ALL, GATHER, SPREAD, FROM_ROOT, IN_PLACE = range(6)
WHOLE, DOMAIN, RAIL = range(3)

CALL = struct.Struct("3q2Q15qdQ")  # mxcomm_call
MEMORY = struct.Struct("5P2q3Qd2iQ")  # mxcomm_memory
_ZERO = array.array("q", [0])


class Rounds(NamedTuple):
    """The rounds that suit a link; plan.Link in Go describes the fields."""

    round_bytes: int
    min_chunk: int
    max_chunk: int
    pair_chunk: int = 0
    lag: int = 1
    ahead: int = 0
    collectives: bool = False
    apart: bool = False
    inner: bool = False


class Round(NamedTuple):
    """Bytes to move. The lists hold each rank's count; for PAIRS `messages`, and for FROM_ROOT the root.

    For a GATHER that begins a batch they hold the number of its rounds, and the start and end of their heads.
    """

    shape: int
    outgoing: slice
    incoming: slice
    sends: list[int]
    receives: list[int]
    level: int = WHOLE
    """Names the communicator that carries the round. The lists count that one's ranks."""
    from_source: int = False
    """The outgoing bytes are those of the source tensor, and not of the workspace."""
    varies: int = False
    """The places are only room. Each message starts with its length, and no more of it need travel."""


Step = tuple[int, int, Round | None]
"""Whether to await the oldest round in flight, whether to run kernels, and which round to start then."""


def messages(words: list[int]) -> "zip[tuple[int, int, int]]":
    """Reads a list of PAIRS as the peer, start and end of each message."""
    return zip(words[::3], words[1::3], words[2::3], strict=True)


class Plan(Handle):
    """One rank's part in one call."""

    def __init__(self, call: bytes, send: bytes, recv: bytes, room: int = 0) -> None:
        lib, room = library(), room or 64 + (len(send) >> 2)  # enough for one round
        table = _ZERO * room
        if failure := lib.mxcomm_plan(call, send, len(send) >> 3, recv, len(recv) >> 3, *table.buffer_info()):
            check(failure, ValueError)
        self.handle, length, self.workspace, self.balance, self.encodes = table[:5]
        self.sent_values, self.sent_bytes, self.stock_between_values, self.between_bytes = table[5:9]
        if length > room:
            self.__del__()
            Plan.__init__(self, call, send, recv, length)
            return
        self.steps: list[Step] = []
        at = 9
        while at < length:
            awaits, computes, shape = table[at : at + 3]
            at, round = at + 3, None
            if shape >= 0:
                level, from_source, varies, a, b, c, d, sent, received = table[at : at + 9]
                middle, end = at + 9 + sent, at + 9 + sent + received
                sends, receives, at = table[at + 9 : middle].tolist(), table[middle:end].tolist(), end
                round = Round(shape, slice(a, b), slice(c, d), sends, receives, level, from_source, varies)
            self.steps.append((awaits, computes, round))
        self.compute: Callable[[int, bytes], int | None] = functools.partial(lib.mxcomm_step, self.handle)
        """Runs the kernels of a step on a packed MEMORY, and returns an error for `check`."""

    def account(self, *, legs: bool) -> dict[str, Any]:
        text = ctypes.c_void_p()
        check(library().mxcomm_account(self.handle, legs, ctypes.byref(text)))
        return json.loads(take_text(text))  # type: ignore[no-any-return]

    @functools.cached_property
    def traffic(self) -> tuple[str, list[tensors.Piece]]:
        """The codec of the largest message, and the pieces of the source that are sent in it."""
        account = self.account(legs=False)
        return account["codec"], list(map(tensors.Piece._make, account["pieces"]))
