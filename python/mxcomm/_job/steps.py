"""Finds where a job's steps end, and times them without waiting for the GPU.

A step ends when one optimizer, the *lead*, has stepped after some traffic of a target. So a job with several
optimizers has one step for all, and so does ZeRO-3, which steps its optimizer once for each sub-group.
"""

import collections
import time
from collections.abc import Callable

import torch

from .._observe import arrivals, ledger
from .._observe.clock import timed_event
from .._observe.history import History

_OVERTAKING = 4  # Another optimizer takes the lead once it has made so many steps to the lead's none.
_RECENT = 512

Moment = float | torch.cuda.Event


def now(gpu: torch.device | None) -> Moment:
    """Returns the time on the host, or a point in the current stream of a GPU."""
    return time.perf_counter() if gpu is None else timed_event(gpu)


def between(start: Moment, end: Moment) -> float:
    """Returns the seconds between two moments of one kind, which the GPU must have passed."""
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    return start.elapsed_time(end) / 1e3  # type: ignore[no-any-return, arg-type]


def once_past(moment: Moment, then: Callable[[], object]) -> None:
    if isinstance(moment, float):
        then()
    else:
        arrivals.after(moment, then)


class Steps:
    def __init__(self, has_codec: Callable[[str], bool]) -> None:
        self.count = 0
        self.gpu: torch.device | None = None
        self._has_codec = has_codec
        self._lead: int | None = None
        self._others: collections.Counter[int] = collections.Counter()
        self._calls = 0
        self._latest: Moment | None = None
        self.recent: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self.history = History()
        """Holds each step's seconds, and 1 if it was compressed."""

    def ends_step(self, optimizer: object) -> bool:
        """Is told of every step of every optimizer."""
        if self._lead not in (None, key := id(optimizer)):
            self._others[key] += 1
            if self._others[key] < _OVERTAKING:
                return False
        self._lead, calls = key, 0
        self._others.clear()
        for row in list(ledger.rows.values()):
            calls += row.calls * self._has_codec(row.key.target)
            if self.gpu is None and row.device.type == "cuda":
                self.gpu, self._latest = row.device, None
        if self.gpu is not None and torch.cuda.is_current_stream_capturing():
            return False
        calls, self._calls = self._calls, calls
        return calls != self._calls or not calls

    def end(self, compressed: bool, timed: Callable[[float], object] | None) -> None:
        """Ends a step. `timed` gets its seconds once they are known."""
        step, start, end = self.count, self._latest, now(self.gpu)
        self.count, self._latest = step + 1, end

        def add() -> None:
            assert start is not None
            self.recent.append(seconds := between(start, end))
            self.history.add(step, seconds, compressed)
            if timed is not None:
                timed(seconds)

        if start is not None:
            once_past(end, add)
