"""What every link does: it binds a plan once, and then opens a transfer for each call of that plan."""

import abc
import enum
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups
from .._native import memory, tensors
from .._native.bases import Lengths
from .._native.plan import Plan, Rounds, Step
from . import agreement
from .agreement import Facts

ONE_STEP: Sequence[Step] = [(False, True, None)]
"""The steps of a transfer whose `compute` has the library run the whole plan, rounds included."""


class Check(enum.Enum):
    """When the ranks compare a call, on a link where that takes a collective of its own."""

    ON_HOST = enum.auto()  # every time, and the host learns the outcome
    ALWAYS = enum.auto()
    ONCE = enum.auto()  # at the first call with each layout
    FIRST = enum.auto()  # at the first call with these facts, whatever its sizes


class Transfer:
    """One call's rounds. No value of the destination is written unless the ranks agree on the call."""

    interruption: BaseException | None = None
    """What a signal raised during a wait. It is for the caller to raise, once the call has ended."""
    tell_lengths: Callable[[Lengths], None]
    """Is set for a plan with rounds that vary. Unless such a round's messages lie in their places in
    host memory, `wait` gives it their lengths."""

    def __init__(self, plan: Plan, workspace: int) -> None:
        self.steps: Sequence[Step] = plan.steps
        self._workspace, self._kernels = workspace, plan.compute

    def workspace(self) -> int:
        """Returns the address at which the kernels find and leave the encoded bytes, until `close`."""
        return self._workspace

    def agree(self) -> None:
        """Raises MismatchError on every rank if any two disagree. The first round does this otherwise."""
        raise NotImplementedError

    def take_as_agreed(self) -> None:
        """Says that the ranks have compared this call in the one just before it, so a link need not."""

    def compute(self, step: int, memory: bytes) -> int | None:
        """Runs a step's kernels, and returns the library's error, if any."""
        return self._kernels(step, memory)

    def start(self, step: int) -> None:
        """Begins to move the bytes of a step's round."""
        raise NotImplementedError

    def wait(self, step: int) -> None:
        """Holds later work back until the oldest round has arrived, and has left its memory."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of the call's memory, whether the call has ended or failed."""


class Binding(abc.ABC):
    """What a link works out once for all calls of a plan."""

    @abc.abstractmethod
    def open(self, dst: Tensor, src: Tensor) -> Transfer:
        """Begins a call on two packed tensors."""


class Link(abc.ABC):
    """Moves bytes on one kind of device among the ranks of one process group."""

    rounds: Rounds
    widening = 1
    """How many times longer a chunk may be under the codec delta, whose messages seldom fill their room."""
    route: str
    """Its name in the statistics."""
    overlaps = True
    """A call may start while the last is still running."""
    threaded: ClassVar[bool]
    """Calls hold the host, and run on the group's threads. If not, they are made where PyTorch's would be."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size, self.device = group.rank(), group.size(), device
        self.alone = self.size == 1
        """No other rank will answer."""

    @property
    def group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("mxcomm: the process group has been destroyed")
        return group

    @abc.abstractmethod
    def bind(self, plan: Plan, facts: Facts, check: Check) -> Binding: ...

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Ends this rank's connections after a failure."""

    def fence(self) -> None:  # noqa: B027
        """Puts the process group's later calls behind what the current stream of a GPU has been given."""

    def end(self, aborted: bool) -> None:  # noqa: B027
        """Frees what would outlast the process group."""

    def judge(self, total: int, facts: Facts, plan: Plan) -> None:
        """Takes the sum of all ranks' balances."""
        if total % (1 << 64):
            raise agreement.explain(groups.store(self.group), self.rank, facts, plan)


def buffers(plan: Plan, dst: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bytes that a call's rounds send from, and those that they receive into."""
    if src.dtype not in tensors.DTYPES:  # No kernel reads it, so its one round goes from tensor to tensor.
        return as_bytes(src), as_bytes(dst)
    workspace = memory.empty_bytes(plan.workspace, src.device)
    return workspace, workspace


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)
