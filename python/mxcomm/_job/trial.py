"""Takes turns between stock and compressed steps inside a job, and then keeps the targets that paid.

Each rank follows the schedule by its own count of steps, but only to make its offers (turns.py). A step's
time goes to the targets that it really had.
"""

import json
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat import reasons
from .._observe import arrivals
from . import verdict
from .steps import Steps
from .turns import FOR_GOOD, Channel, Span
from .verdict import STOCK, Targets

WARM_UP = 3  # steps, in which frameworks rebuild their buckets and compile
_SHORTEST_TURN, _LONGEST_TURN = 3, 6


class Trial:
    def __init__(
        self,
        store: dist.Store,
        length: int,
        steps: Steps,
        rounds: Callable[[str], bool],
        announce: Callable[[], object],
    ) -> None:
        """The store's keys must be of this attempt alone. `announce` is called when there is news."""
        self._store, self._length, self._rounds = store, length, rounds
        self._announce, self._has_announced = announce, False
        self._steps, self._start = steps, steps.count
        self._channels: dict[str, Channel] = {}
        self._seen: set[str] = set()
        self._times: dict[Targets, dict[int, list[float]]] = {}  # by the turn
        self._turn = _SHORTEST_TURN
        self._used: set[Targets] = set()
        self._used_before: set[Targets] = set()
        self.verdict: dict[str, Any] | None = None

    def see(self, target: str) -> None:
        """Learns that a codec could serve a target. The stages of a pipeline may each see other ones."""
        if not self._seen:  # A job may take many steps before its first traffic.
            self._start = self._steps.count + WARM_UP
        if target not in self._seen:
            self._seen.add(target)
            self._store.append("targets", json.dumps(target) + "\n")  # type: ignore[attr-defined]

    def count(self, name: str) -> Targets:
        """Counts a call on a channel, and returns the targets that all its ranks compress at that call."""
        channel = self._channels.get(name) or self._channels.setdefault(name, Channel(self._store, name))
        self._used.add(targets := channel.count(self._offer))
        if self.verdict is None and channel.is_settled:
            self.verdict = json.loads(self._store.get("verdict"))
        return targets

    @property
    def reason(self) -> str:
        """Says why a call that `count` has left out is exact."""
        return reasons.TURN if self.verdict is None else reasons.UNPAID

    @property
    def is_compressing(self) -> bool:
        return any(self._used)

    def _offer(self, channel: Channel) -> Span:
        if self.verdict is None and self._store.check(["verdict"]):
            self.verdict = json.loads(self._store.get("verdict"))
        if self.verdict is not None:
            return Span(frozenset(self.verdict["kept"]), FOR_GOOD)
        if (step := self._steps.count - self._start) < 0 or not self._times:
            return Span(STOCK, channel.calls_in(1))
        # Every other round goes backwards, so that a drift in the job's speed favours nobody.
        there_and_back = [*self._times, *reversed(self._times)]
        targets = there_and_back[step // self._turn % len(there_and_back)]
        left = self._turn - step % self._turn
        return Span(
            targets, channel.calls_in(min(left, self._length - step) if step < self._length else left)
        )

    def timer(self) -> Callable[[float], None] | None:
        """Returns what takes the time of the step that is ending. A turn's first has stale bases."""
        used, before, self._used, self._used_before = self._used, self._used_before, set(), self._used
        if self.verdict is not None or len(used) != 1 or used != before:
            return None
        if (turns := self._times.get(next(iter(used)))) is None:
            return None
        return turns.setdefault((self._steps.count - self._start) // self._turn, []).append

    def step_ended(self) -> None:
        if self.verdict is None and self._seen:
            self._advance()
        elif self.verdict is None and self._steps.count - self._start == self._length:
            self._announce()
        if self.verdict is not None and not self._has_announced:
            self._has_announced = True
            self._announce()

    def _advance(self) -> None:
        for channel in self._channels.values():
            channel.end_step()
        if (step := self._steps.count - self._start) == 0:
            self._plan()
        if step >= self._length:
            arrivals.collect(block=True)
            # Pauses can spoil whole turns. The trial then goes on, to twice its length at most.
            fewest = min(sum(map(len, turns.values())) for turns in self._times.values())
            if fewest >= verdict.FEWEST_TIMES or step >= 2 * self._length:
                self.verdict = json.loads(self._store.compare_set("verdict", "", json.dumps(self._judge())))

    def _plan(self) -> None:
        own = json.dumps(sorted(set(map(json.loads, self._store.get("targets").splitlines()))))
        sets = verdict.candidates(json.loads(self._store.compare_set("plan", "", own)))
        if self._length < 2 * _SHORTEST_TURN * len(sets):
            sets = sets[:2]
        self._times = {targets: {} for targets in sets}
        self._turn = max(_SHORTEST_TURN, min(_LONGEST_TURN, self._length // (3 * len(sets))))

    def so_far(self) -> dict[str, Any]:
        """Returns this rank's own times, for a report that comes before the verdict."""
        return self._judge() | {"kept": [], "outcome": "unfinished" if self._seen else "no traffic"}

    def _judge(self) -> dict[str, Any]:
        turns = {each: [list(turn) for turn in list(own.values())] for each, own in self._times.items()}
        return verdict.judge(turns, self._rounds)
