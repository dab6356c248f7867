"""Times a row's calls: all of them on CPUs, and on GPUs a sample, since events cost the host time."""

import collections
import functools
import time
from collections.abc import Callable

import torch

# On a GPU one call in so many is timed, first often and then seldom. They are primes, so that each of a
# step's calls gets its turn.
_EARLY_GAP, _EARLY_CALLS, _LATE_GAP = 7, 100, 61


def timed_event(gpu: torch.device) -> torch.cuda.Event:
    """Marks the point that a GPU's current stream has been given."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._calls = self._covered = 0
        self._due = 2  # The first call also connects the ranks.
        self._spans: collections.deque[tuple[torch.cuda.Event, torch.cuda.Event, int]] = collections.deque()
        self._seconds, self._timed = 0.0, 0

    @property
    def has_run(self) -> bool:
        return self._calls > 0

    def start(self) -> Callable[[], None] | None:
        """Starts to time a call, or skips it. Call the result on the stream on which the call has ended."""
        self._calls += 1
        if not self._on_gpu:
            began = time.perf_counter()
            return lambda: self._add(time.perf_counter() - began, 1)
        if self._calls < self._due or torch.cuda.is_current_stream_capturing():
            return None
        self._due = self._calls + (_EARLY_GAP if self._calls < _EARLY_CALLS else _LATE_GAP)
        stands_for, self._covered = self._calls - self._covered, self._calls
        self.collect()
        return functools.partial(self._stop, timed_event(self._device), stands_for)

    def _stop(self, start: torch.cuda.Event, stands_for: int) -> None:
        self._spans.append((start, timed_event(self._device), stands_for))

    def _add(self, seconds: float, calls: int) -> None:
        self._seconds += seconds * calls
        self._timed += calls

    def collect(self) -> None:
        while self._spans and self._spans[0][1].query():
            start, end, calls = self._spans.popleft()
            self._add(start.elapsed_time(end) / 1e3, calls)

    def seconds(self) -> float | None:
        """Returns the time of all calls, scaled up from those that were timed and collected."""
        return self._seconds * self._calls / self._timed if self._timed else None
