"""Has the ranks of a group switch between stock and compressed calls together, with no rank waiting.

Steps are no shared clock: a rank that has joined takes none. But the ranks make the same calls. So those are
counted in *spans*, and at the end of each, every rank offers the store a next one. The first offer holds.
"""

import collections
import json
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

FOR_GOOD = -1


class Span(NamedTuple):
    targets: frozenset[str]
    """Those that are compressed."""
    calls: int


class Channel:
    """Calls that some ranks all make, in one order: those of a target on a group, or one pair's sends."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store, self._name = store, name
        self._spans = self._left = self._in_step = 0
        self._targets: frozenset[str] = frozenset()
        self._in_steps: collections.deque[int] = collections.deque(maxlen=3)

    @property
    def is_settled(self) -> bool:
        return self._left == FOR_GOOD

    def count(self, offer: Callable[["Channel"], Span]) -> frozenset[str]:
        """Counts a call, and returns the targets that are compressed at it."""
        if self._left == 0:
            own, self._spans = offer(self), self._spans + 1
            text = json.dumps([sorted(own.targets), own.calls])
            targets, self._left = json.loads(self._store.compare_set(f"{self._name} {self._spans}", "", text))
            self._targets = frozenset(targets)
        self._left -= self._left > 0
        self._in_step += 1
        return self._targets

    def end_step(self) -> None:
        if self._in_step:
            self._in_steps.append(self._in_step)
        self._in_step = 0

    def calls_in(self, steps: int) -> int:
        """Guesses how many calls remain of so many steps, the current one included.

        Too few only cost another offer, and a step that had an evaluation in it would suggest too many.
        """
        if not self._in_steps:
            return max(1, self._in_step)
        usual = min(self._in_steps)
        return left if (left := steps * usual - self._in_step) > 0 else usual
