"""The link through shared memory, among the ranks of a gloo group that are on one host.

If that is all of them, a call is one call of the library. Otherwise gloo takes the other ranks' messages,
and every rank's header.
"""

import functools

from torch import Tensor

from .._compat import groups, timeouts
from .._native import shared as native
from .._native.choices import Answer
from .._native.plan import Plan, Rounds
from .._native.shared import SharedMemory
from . import agreement
from .agreement import Facts
from .gloo import GlooBinding, GlooLink
from .link import ONE_STEP, Binding, Check, Link, Transfer, buffers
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
    gloo.shared_memory = [lane.hang_up for lane in lanes]
    return SharedLink(gloo, lanes) if any(lane.handle for lane in lanes) else gloo


class SharedLink(Link):
    threaded = True

    def __init__(self, gloo: GlooLink, lanes: list[SharedMemory]) -> None:
        super().__init__(gloo.group, gloo.device)
        self.gloo, self.lanes, self.whole = gloo, lanes, len(lanes) == 1
        self.overlaps, cell = not self.whole, lanes[0].cell
        self.route = "shared memory" if self.whole else "shared memory and network"
        rounds = Rounds(cell * self.size, cell, cell, lag=lanes[0].lag) if self.whole else gloo.rounds
        self.rounds, self.widening = rounds._replace(apart=True), 1 if self.whole else gloo.widening

    def bind(self, plan: Plan, facts: Facts, check: Check) -> Binding:
        return _Binding(self, plan, facts)

    def hang_up(self) -> None:
        self.gloo.hang_up()


class _Binding(Binding):
    def __init__(self, link: SharedLink, plan: Plan, facts: Facts) -> None:
        self.link, self.plan, self.facts = link, plan, facts
        between_hosts = () if link.whole else link.lanes
        self._outer = [GlooBinding(link.gloo, plan, facts, lane.members) for lane in between_hosts]

    def open(self, dst: Tensor, src: Tensor) -> Transfer:
        memory = buffers(self.plan, dst, src)
        if src.is_cuda:
            return StagedTransfer(self.plan, functools.partial(self.open_on, in_place=False), *memory)
        return self.open_on(*memory, in_place=True)

    def open_on(self, outgoing: Tensor, incoming: Tensor, in_place: bool) -> Transfer:
        """Begins a call whose rounds lie in host memory. With `in_place`, its kernels run there too."""
        link = self.link
        turn = link.gloo.calls % len(link.lanes)
        lane, outer = link.lanes[turn], None if link.whole else self._outer[turn].open_on(outgoing, incoming)
        if outer is not None and not lane.handle:
            return outer
        state = lane.state
        state.outgoing, state.incoming, state.in_place = outgoing.data_ptr(), incoming.data_ptr(), in_place
        state.seconds = timeouts.seconds(link.group, link.device)
        return _Transfer(self, lane, outer, (outgoing, incoming))


class _Transfer(Transfer):
    _bound = False

    def __init__(
        self, binding: _Binding, lane: SharedMemory, outer: Transfer | None, memory: tuple[Tensor, Tensor]
    ) -> None:
        super().__init__(binding.plan, lane.state.incoming)
        self._link, self._plan, self._facts = binding.link, binding.plan, binding.facts
        self._lane, self._outer, self._memory = lane, outer, memory  # The library has only its addresses.
        if outer is None:
            self.steps = ONE_STEP

    def agree(self) -> None:
        if self._outer is None:
            self._do(native.AGREE)
        else:
            self._outer.agree()

    def take_as_agreed(self) -> None:
        if self._outer is not None:
            self._outer.take_as_agreed()

    def compute(self, step: int, memory: bytes) -> None:
        if self._outer is None:
            return self._do(native.RUN, 0, memory)
        self._bind()
        return self._do(native.COMPUTE, step, memory)

    def start(self, step: int) -> None:
        self._bind()
        if self._outer is not None:
            self._outer.start(step)
        self._do(native.DEPART, step)

    def wait(self, step: int) -> None:
        self._do(native.ARRIVE, step)
        if self._outer is not None:
            self._outer.wait(step)
            self.interruption = self.interruption or self._outer.interruption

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
