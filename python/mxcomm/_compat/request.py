"""A call of PyTorch's that has not started, and what adapters know of the parameters in it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class Request:
    """A collective, send or receive. A side is one tensor, or one for each rank."""

    factor: float | None = 1.0
    """What a reduction's sum is multiplied by. It is None if the operation is no sum."""
    op: dist.ReduceOp | None = None
    """The reduction as PyTorch's functions take it, where an adapter knows that."""
    several = False
    """It is many sends, receives or broadcasts in one."""
    coalesced = False
    """It is one of several collectives in one call. Those that are left to PyTorch start later, as one."""
    caller = ""
    """The module that called torch.distributed, where the tap took the call. It is "" for C++."""
    peer = -1  # or the root
    tag = 0
    splits: tuple[Sequence[int], Sequence[int]] = (), ()  # of dst and src
    key = 0
    """Names the weights in a gather or broadcast that will come again, as `key_of` does."""
    holds_host = False
    """Is set by whoever makes the call such that the host waits for the peers."""
    encoded = False
    """Is set by whoever makes the call with a codec that rounds."""

    def __init__(
        self,
        name: str,
        group: dist.ProcessGroup,
        dst: list[Tensor],
        src: list[Tensor],
        async_op: bool,
        stock: Callable[..., dist.Work | None],
    ) -> None:
        """`stock` makes the call as PyTorch would. The tap's takes changed arguments by name."""
        self.name, self.group, self.dst, self.src, self.async_op = name, group, dst, src, async_op
        self.stock, self.first = stock, (src or dst)[0]
        self.whole = dst if name == "all_gather" or name == "recv" else src
        """The larger side, which is the same on all ranks of a reduction or gather."""


_keys = itertools.count(1)


def key_of(owner: object, part: Hashable = None) -> int:
    """Returns a number for one of an object's tensors, which nothing else in this process has had."""
    keys = vars(owner).setdefault("_mxcomm_keys", {})
    return keys.get(part) or keys.setdefault(part, next(_keys))  # type: ignore[no-any-return]


class Part(NamedTuple):
    """One parameter's values in a buffer, or padding."""

    values: int
    names: tuple[str, ...] = ()
    """A tied parameter has several, and padding none."""
    dims: int = 2
    frozen: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """What a buffer holds. An adapter gives the same object each time, so that the call can be looked up."""

    shares: Sequence[Sequence[Part]]
    """The parts of each rank's shard, or one list that holds for all. For an all-reduce, the buffer's."""
    accumulates: Callable[[], Tensor | None] | None = None
    """A weak reference to the parameter whose gradient the buffer is, if that holds earlier micro-batches."""


Describe = Callable[[], Contents | str]
"""Returns a buffer's contents, or the reason why it must be exact. It raises MissingError in a release of
the framework that the adapter does not know."""

Handler = Callable[[Request, Describe | None], dist.Work | None]
"""Makes a call that an adapter has declared to hold a framework's gradients or weights. With no way to
describe it, the call is from a hook or a comm that the script has given the framework."""
