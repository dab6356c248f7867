"""Under --observe, measures what a step spends on the calls that a codec could serve, for prediction.py."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import pytorch, waits
from .._compat.request import Request
from .._native import bases
from .._observe import arrivals, samples
from .._observe.ledger import Row
from .._policy import names
from . import steps
from .steps import Moment

_PERIOD = 32  # Of so many steps it watches the first two, and at first all.
_KEPT_STEPS = 9
_MOST_CALLS = 1 << 15  # in a step. With more, the job has left its training, and the step is dropped.
_RUN, _RUNS = 1024, 8  # a tile of delta's blocks


@dataclasses.dataclass
class _Call:
    row: Row
    values: int
    value_bytes: int
    start: Moment
    end: Moment | None = None


@dataclasses.dataclass
class _Step:
    start: Moment
    cpu_start: float
    calls: list[_Call] = dataclasses.field(default_factory=list)
    waits: list[_Call | tuple[Moment, Moment]] = dataclasses.field(default_factory=list)
    """On a GPU, the times in which the script's stream stood still."""
    last_bucket: _Call | None = None
    gathers: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    weights: list[tuple[Row, object, int, Tensor]] = dataclasses.field(default_factory=list)


class Observer:
    def __init__(self, codec: Callable[[str], str]) -> None:
        self._codec = codec
        self._step: _Step | None = None
        self._stream: torch.cuda.Stream | None = None
        self._unwatch: Callable[[], None] | None = None
        self._bases: dict[object, Tensor] = {}
        self._found: collections.deque[dict[str, Any]] = collections.deque(maxlen=_KEPT_STEPS)

    def start(self, row: Row, request: Request) -> Callable[[], None] | None:
        """Starts to time a call. Call the result on the stream on which the call has ended."""
        step, first, codec = self._step, request.first, self._codec(row.key.target)
        if step is None or codec == "none" or first.is_cuda != (self._stream is not None):
            return None
        if pytorch.is_capturing(first):
            return None
        values, gpu = sum(map(Tensor.numel, request.whole)), first.device if first.is_cuda else None
        if len(step.calls) >= _MOST_CALLS:
            self.stop()
            return None
        if codec == names.DELTA:
            step.gathers[key := request.key or first.data_ptr()] += 1
            # Later micro-batches find the weights unchanged, which costs next to nothing.
            if step.gathers[key] <= 2 and (sample := samples.spread(first, _RUN, _RUNS)) is not None:
                step.weights.append((row, key, values, sample))
        step.calls.append(call := _Call(row, values, first.itemsize, steps.now(gpu)))
        if gpu is not None and request.async_op and not request.caller:
            step.last_bucket = call  # DDP waits in C++, once it has started all.
        elif gpu is not None and torch.cuda.current_stream(gpu) == self._stream:
            is_functional = "_functional_collectives" in request.caller  # So do these, and at once.
            step.waits += [call] if is_functional or not request.async_op else []
        return lambda: setattr(call, "end", steps.now(gpu))

    def step_ended(self, count: int, gpu: torch.device | None) -> None:
        step = self._step
        watches = count < _PERIOD or count % _PERIOD < 2
        if step is not None:
            end, worked = steps.now(gpu if self._stream else None), time.thread_time() - step.cpu_start
            on_host: list[Tensor] = []
            for *_, sample in step.weights:
                arrivals.on_host(sample, on_host.append)
            steps.once_past(steps.now(gpu), functools.partial(self._add, step, end, worked, on_host, watches))
        self.stop()
        if watches:
            self._step = _Step(steps.now(gpu), time.thread_time())
            if gpu is not None:
                self._stream = torch.cuda.current_stream(gpu)
                self._unwatch = waits.watch(self._stream, self._waiting)

    def stop(self) -> None:
        self._step = None
        if self._unwatch is not None:
            self._unwatch()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        assert self._stream is not None
        start = steps.now(self._stream.device)
        yield
        if self._step is not None:
            self._step.waits.append((start, steps.now(self._stream.device)))

    def _add(self, step: _Step, end: Moment, worked: float, weights: list[Tensor], has_next: bool) -> None:
        def span(of: _Call | tuple[Moment, Moment]) -> tuple[float, float]:
            moments = (of.start, of.end) if isinstance(of, _Call) else of
            if not all(_has_passed(moment) for moment in moments):  # The call lasts into the next step.
                return 0.0, 0.0
            return steps.between(step.start, moments[0]), steps.between(step.start, moments[1])  # type: ignore[arg-type]

        rows: dict[Row, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
        for call, busy in zip(step.calls, _own_times(map(span, step.calls)), strict=True):
            figures = {
                "calls": 1,
                "values": call.values,
                "bytes": call.values * call.value_bytes,
                "busy": busy,
            }
            for name, figure in figures.items():
                rows[call.row][name] += figure
        had_bases = self._add_changes(step, weights, rows)
        if not has_next:
            self._bases = {}
        seconds = steps.between(step.start, end)
        if isinstance(end, float):  # The thread waits whenever it does not work.
            waited = seconds - worked
        else:
            waited = sum(_own_times(map(span, [*step.waits, *filter(None, [step.last_bucket])])))
        if had_bases or not step.weights:
            self._found.append({"seconds": seconds, "waited": max(0.0, waited), "rows": dict(rows)})

    def _add_changes(self, step: _Step, weights: list[Tensor], rows: dict[Row, dict[str, float]]) -> bool:
        """Adds what delta would send, and the time of one pass. Says whether the last step left bases."""
        earlier, self._bases = self._bases, {}
        for (row, key, values, _), sample in zip(step.weights, weights, strict=True):
            base = self._bases.get(place := (key, sample.shape, sample.dtype), earlier.get(place))
            base = self._bases[place] = torch.zeros_like(sample) if base is None else base
            began = time.thread_time()
            rows[row]["encoded"] += bases.length_of_change(sample, base) * values / sample.numel()
            rows[row]["pass_seconds"] += (time.thread_time() - began) * values / sample.numel()
        return bool(earlier)

    def usual_step(self) -> dict[str, Any] | None:
        """Returns the figures of the median among the latest steps that were watched."""
        found = sorted(self._found, key=lambda step: step["seconds"])
        return found[(len(found) - 1) // 2] if found else None


def _has_passed(moment: Moment | None) -> bool:
    return moment is not None and (isinstance(moment, float) or moment.query())


def _own_times(spans: Iterable[tuple[float, float]]) -> list[float]:
    """Shares out the time that some spans cover. Where they overlap, it goes to the one that began first."""
    numbered = sorted(enumerate(spans), key=lambda pair: pair[1])
    times, covered = [0.0] * len(numbered), 0.0
    for index, (start, end) in numbered:
        times[index], covered = max(0.0, end - max(start, covered)), max(covered, end)
    return times
