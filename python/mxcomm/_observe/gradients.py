"""Measures the error of the gradient that the optimizer gets, against an exact reduction of a sample.

The ranks add up a few of their terms in float32, in a small all-reduce beside the real call. All of them
must make that, so which calls are sampled follows from their number alone.
"""

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, pytorch, tap
from .._compat.request import Contents, Part, Request
from . import arrivals
from .gradient_sample import Runs
from .history import History

_PERIOD, _MOST_BUFFERS = 128, 4096
_RECENT_STEPS, _MOST_NAMES = 8, 256


def window_of(call: int) -> int | None:
    """Returns the first call of the run of sampled calls to which a buffer's call belongs, if any.

    The ranks have not agreed how many calls make a step. So the runs are of many lengths, and some of them
    hold whole steps. They take a quarter of the first calls, and a sixteenth of all.
    """
    if call < _PERIOD:
        start = 1 << max(1, call.bit_length() - 1)
        length = max(1, start // 4)
    else:
        periods = call // _PERIOD
        start, length = periods * _PERIOD, min(_PERIOD, 2 * (periods & -periods))
    return start if start <= call < start + length else None


@dataclasses.dataclass
class _Sample:
    exact: Tensor | None = None
    """Is None if the call rounds nothing."""
    work: dist.Work | None = None
    terms: Tensor | None = None
    """The sum of the squares of each run in all ranks' terms, as this rank's own suggest it."""
    result: Tensor | None = None


class _Buffer:
    """The calls of one kind that one group makes for the same parameters."""

    def __init__(self, shares: Sequence[Sequence[Part]], request: Request, accumulates: bool) -> None:
        self.scatters, self.accumulates = request.name == "reduce_scatter", accumulates
        rank, self.ranks, device = request.group.rank(), request.group.size(), request.first.device
        shares = [*shares] * self.ranks if self.scatters and len(shares) == 1 else shares
        self.runs = functools.cache(functools.partial(Runs, shares, rank * self.scatters, device))
        self.calls, self.step, self.calls_in_step, self.window = 0, -1, 0, 0
        self.samples: list[_Sample] = []

    def squares(self) -> Tensor | None:
        """Returns for each run the squares of a step's error, of its gradient, and of the ranks' terms."""
        samples, self.samples = self.samples, []
        if not samples or any(each.result is None for each in samples):
            return None
        error: Any = 0
        gradient: Any = 0
        terms: Any = 0
        for sample in samples:
            assert sample.result is not None
            if sample.work is not None:
                sample.work.wait()  # It ended before the real call did.
            exact = sample.result if sample.exact is None else sample.exact[self.runs().own]
            error = error + sample.result - exact
            gradient = sample.result - error if self.accumulates else gradient + exact
            terms = terms + (exact.double().square().sum(1) if sample.terms is None else sample.terms)
        return torch.stack([error.double().square().sum(1), gradient.double().square().sum(1), terms], 1)


class _Buffers:
    """Those of one kind of call. An adapter may describe one anew on some ranks, so they go by value."""

    def __init__(self) -> None:
        self._by_value: dict[Hashable, _Buffer] = {}
        self._known: weakref.WeakKeyDictionary[Contents, _Buffer] = weakref.WeakKeyDictionary()

    def find(self, request: Request, contents: Contents, accumulates: bool) -> _Buffer | None:
        if (buffer := self._known.get(contents)) is None:
            key = tuple(map(tuple, contents.shares))
            if key not in self._by_value and len(self._by_value) >= _MOST_BUFFERS:
                return None
            buffer = self._known[contents] = self._by_value.setdefault(
                key, _Buffer(key, request, accumulates)
            )
        return buffer


class GradientErrors:
    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Hashable, _Buffers]]
        self._buffers = weakref.WeakKeyDictionary()
        self._step = 0
        self._sampled: dict[_Buffer, None] = {}
        self._history, self._has_whole_steps = History(), False
        self._recent: collections.deque[dict[str, tuple[float, float]]] = collections.deque(
            maxlen=_RECENT_STEPS
        )

    def watch(
        self, request: Request, contents: Contents, src: Tensor, rounds: bool, accumulates: bool
    ) -> Callable[[Tensor], None] | None:
        """Counts a reduction that is about to start. If it is sampled, returns what to give its result.

        Args:
            rounds: if not, the call needs no other rank here, and only adds to the gradient's size.
            accumulates: the buffer holds the result of the step's earlier calls too.
        """
        if (kinds := self._buffers.get(request.group)) is None:
            kinds = self._buffers[request.group] = collections.defaultdict(_Buffers)
        buffer = kinds[request.name, rounds].find(request, contents, accumulates)
        if buffer is None or pytorch.is_capturing(src):
            return None
        if buffer.step != self._step:
            buffer.step, buffer.calls_in_step = self._step, 0
        buffer.calls, buffer.calls_in_step = buffer.calls + 1, buffer.calls_in_step + 1
        if (window := window_of(buffer.calls - 1)) is None:
            return None
        if groups.abilities(request.group, src.device).fake:  # In a dry run no sum is real.
            return None
        if window != buffer.window:
            buffer.window, buffer.samples = window, []
        sample, runs = _Sample(), buffer.runs()
        if rounds:
            sample.exact = runs.take(src, window, only_own=False).mul_(request.factor or 1.0)
            sample.terms = sample.exact[runs.own].double().square().sum(1) * buffer.ranks
            sample.work = tap.unseen(dist.all_reduce, sample.exact, group=request.group, async_op=True)
        buffer.samples.append(sample)
        self._sampled[buffer] = None
        return lambda dst: setattr(sample, "result", runs.take(dst, window, only_own=True))

    def end_step(self, step: int) -> None:
        """Is called on the stream on which the optimizer has read the gradients."""
        sampled, self._sampled, self._step = self._sampled, {}, step + 1
        held = [sample for buffer in sampled for sample in buffer.samples]
        is_whole = all(len(buffer.samples) == buffer.calls_in_step for buffer in sampled)
        found = {buffer: squares for buffer in sampled if (squares := buffer.squares()) is not None}
        if found and any(sample.exact is not None for sample in held):
            device = next(iter(found.values())).device
            found = {buffer: squares for buffer, squares in found.items() if squares.device == device}
            add = functools.partial(self._add, step, is_whole, list(found), held)
            arrivals.on_host(torch.cat(list(found.values())), add)

    def _add(self, step: int, is_whole: bool, buffers: list[_Buffer], _: object, squares: Tensor) -> None:
        """The unused argument keeps the samples alive, since they are other streams' memory."""
        if not squares.isfinite().all():  # The step has overflowed.
            return
        if is_whole != self._has_whole_steps:
            if not is_whole:
                return
            # Until now, some of a step's micro-batches have had to stand for all.
            self._history, self._has_whole_steps = History(), True
            self._recent.clear()
        scattered: dict[str, Any] = collections.defaultdict(int)
        summed: dict[str, Any] = collections.defaultdict(int)
        for buffer, own in zip(buffers, squares.split([len(b.runs().owners) for b in buffers]), strict=True):
            runs = buffer.runs()
            # The report adds the ranks' figures up, and all ranks of an all-reduce have the same.
            weighted = own * runs.weights[:, None] / (1 if buffer.scatters else buffer.ranks)
            by_part = own.new_zeros(len(runs.names), 3).index_add_(0, runs.owners, weighted)
            for name, figures in zip(runs.names, by_part.numpy(), strict=True):
                (scattered if buffer.scatters else summed)[name] += figures
        found = {name: (float(error), float(size)) for name, (error, size, _) in scattered.items()}
        for name, (error, size, terms) in summed.items():
            # Under HSDP, the terms of the all-reduce carry the error of a reduce-scatter.
            earlier, of = found.get(name, (0.0, 0.0))
            found[name] = float(error + (terms * earlier / of if of else 0)), float(size)
        self._recent.append(found)
        self._history.add(
            step, sum(error for error, _ in found.values()), sum(size for _, size in found.values())
        )

    def account(self) -> dict[str, Any]:
        """Returns squares of errors and of gradients: by step, and by parameter over the latest steps."""
        by_name: dict[str, tuple[float, float]] = {}
        for step in list(self._recent):
            for name, (error, size) in step.items():
                earlier = by_name.get(name, (0.0, 0.0))
                by_name[name] = earlier[0] + error, earlier[1] + size
        ranked = sorted(by_name.items(), key=lambda item: -item[1][0] / (item[1][1] or math.inf))
        return {"steps": list(self._history.points), "parameters": dict(ranked[:_MOST_NAMES])}
