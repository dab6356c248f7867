"""What every link does."""

import abc
import enum
import weakref
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups
from .._native.plan import Plan, Round, Rounds
from . import agreement
from .agreement import Facts


class Check(enum.Enum):
    """How hard a link must try, where comparing calls has a price."""

    NOW = enum.auto()  # The host must learn the outcome.
    ALWAYS = enum.auto()
    FIRST = enum.auto()  # Facts that were agreed on before need no check.


class Transfer(abc.ABC):
    """One call's rounds. No byte of `incoming` is written unless the ranks agree on the call."""

    interruption: BaseException | None = None
    """What a signal raised during a wait. It is for the caller to raise, once the call has ended."""

    @abc.abstractmethod
    def agree(self) -> None:
        """Raises MismatchError on every rank if any two disagree. The first `start` does this otherwise."""

    @abc.abstractmethod
    def start(self, round: Round) -> None:
        """Begins to move a round's bytes."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Holds later work back until the oldest round has arrived, and has left its memory."""

    def run(self, plan: Plan, memory: bytes) -> None:
        """Takes the plan's steps."""
        for index, (awaits, computes, round) in enumerate(plan.steps):
            if awaits:
                self.wait()
            if computes:
                self.compute(plan, index, memory)
            if round is not None:
                self.start(round)

    def compute(self, plan: Plan, step: int, memory: bytes) -> None:
        plan.compute(step, memory)


class Link(abc.ABC):
    """Moves bytes on one kind of device among the ranks of one process group."""

    rounds: Rounds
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
    def open(self, plan: Plan, facts: Facts, check: Check, outgoing: Tensor, incoming: Tensor) -> Transfer:
        """Begins a call whose rounds lie in these two uint8 tensors."""

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Ends the group's connections after a failure, so that no peer waits for this rank in vain."""

    def judge(self, total: int, facts: Facts, plan: Plan) -> None:
        """Takes the sum of all ranks' balances."""
        if total % (1 << 64):
            raise agreement.explain(groups.store(self.group), self.rank, facts, plan)
