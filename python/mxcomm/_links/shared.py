"""The link through shared memory, among the ranks of a gloo group that are on one host.

If that is all of them, a call is one call of the library. Otherwise gloo takes the other ranks' messages,
and every rank's header.
"""

import functools

from torch import Tensor

from .._compat import groups, timeouts
from .._native import shared as native
from .._native.choices import Answer
from .._native.plan import Plan, Round, Rounds
from .._native.shared import SharedMemory
from . import agreement
from .agreement import Facts
from .gloo import GlooLink
from .link import Check, Link, Transfer
from .staged import StagedTransfer


def connect(gloo: GlooLink, route: str, answer: Answer) -> Link:
    """Returns the link that a group's calls take from now on. All ranks call it together."""
    new = functools.partial(SharedMemory, route, gloo.rank, gloo.size, gloo.rounds.lag)
    lanes = [new(answer)]
    if len(lanes[0].members) < gloo.size:
        # Two calls may be in flight between hosts. Whatever is amiss has been said once.
        lanes.append(new(lambda question, text: "" if question == "log" else answer(question, text)))
    if len(lanes[-1].members) == gloo.size:
        del lanes[:-1]
    gloo.beside = [lane.hang_up for lane in lanes]
    return SharedLink(gloo, lanes) if any(lane.handle for lane in lanes) else gloo


class SharedLink(Link):
    threaded = True

    def __init__(self, gloo: GlooLink, lanes: list[SharedMemory]) -> None:
        super().__init__(gloo.group, gloo.device)
        self.gloo, self.lanes, self.whole = gloo, lanes, len(lanes) == 1
        self.overlaps, cell = not self.whole, lanes[0].cell
        self.route = "shared memory" if self.whole else "shared memory and network"
        rounds = Rounds(cell * self.size, cell, cell, lag=lanes[0].lag) if self.whole else gloo.rounds
        self.rounds = rounds._replace(apart=True)

    def open(self, plan: Plan, facts: Facts, check: Check, outgoing: Tensor, incoming: Tensor) -> Transfer:
        if outgoing.is_cuda:
            return StagedTransfer(functools.partial(self._open, plan, facts, False), outgoing, incoming)
        return self._open(plan, facts, True, outgoing, incoming)

    def _open(self, plan: Plan, facts: Facts, in_place: bool, outgoing: Tensor, incoming: Tensor) -> Transfer:
        lane, outer = self.lanes[self.gloo.calls % len(self.lanes)], None
        if not self.whole:
            outer = self.gloo.open_among(lane.members, plan, facts, outgoing, incoming)
            if not lane.handle:
                return outer
        state = lane.state
        state.outgoing, state.incoming, state.in_place = outgoing.data_ptr(), incoming.data_ptr(), in_place
        state.seconds = timeouts.seconds(self.group, self.device)
        return _Transfer(self, lane, plan, facts, outer)

    def hang_up(self) -> None:
        self.gloo.hang_up()


class _Transfer(Transfer):
    _started = _awaited = -1  # the last steps that did so
    _bound = False

    def __init__(
        self, link: SharedLink, lane: SharedMemory, plan: Plan, facts: Facts, outer: Transfer | None
    ) -> None:
        self._link, self._lane, self._plan, self._facts, self._outer = link, lane, plan, facts, outer

    def agree(self) -> None:
        if self._outer is None:
            self._do(native.AGREE)
        else:
            self._outer.agree()

    def start(self, round: Round) -> None:
        self._bind()
        self._started += 1
        while self._plan.steps[self._started][2] is None:
            self._started += 1
        if self._outer is not None:
            self._outer.start(round)
        self._do(native.DEPART, self._started)

    def wait(self) -> None:
        self._awaited += 1
        while not self._plan.steps[self._awaited][0]:
            self._awaited += 1
        self._do(native.ARRIVE, self._awaited)
        if self._outer is not None:
            self._outer.wait()
            self.interruption = self.interruption or self._outer.interruption

    def run(self, plan: Plan, memory: bytes) -> None:
        if self._outer is None:
            return self._do(native.RUN, 0, memory)
        self._bind()
        return super().run(plan, memory)

    def compute(self, plan: Plan, step: int, memory: bytes) -> None:
        self._do(native.COMPUTE, step, memory)

    def _bind(self) -> None:
        if not self._bound:
            self._bound = True
            self._do(native.BIND)

    def _do(self, action: int, step: int = 0, memory: bytes | None = None) -> None:
        link, state = self._link, self._lane.state
        state.outcome = native.FAILED
        try:
            why = self._lane.do(self._plan, action, step, memory)
        except BaseException as signal:  # Python holds a signal back until the library has returned.
            if state.outcome != native.DONE:
                raise
            self.interruption = signal
        if state.outcome == native.DONE:
            return
        if state.outcome == native.MISMATCH:
            raise agreement.explain(groups.store(link.group), link.rank, self._facts, self._plan)
        if state.outcome == native.LOST:
            raise link.gloo.lost(state.peer, RuntimeError(why))
        culprit = f"what rank {state.peer} wrote is corrupt: " if state.outcome == native.CORRUPT else ""
        raise RuntimeError(f"mxcomm: {culprit}{why}")
