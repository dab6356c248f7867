"""One rank's account of all its traffic: bytes, time and samples, by target and group."""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._native import tensors
from . import stats

# A sample is runs of whole groups, spread over its tensor.
_RUN, _RUNS, _SAMPLES = 512, 32, 16
_TIMED_ON_GPUS = 7  # One call in so many; a prime, so that each of a step's calls gets its turn.


class Key(NamedTuple):
    target: str  # "" for traffic that none covers
    group: str
    call: str
    codec: str
    reason: str  # why it is exact, if it is


@dataclasses.dataclass(eq=False)
class Row:
    ranks: list[int]
    """The group's, in the job."""
    device: torch.device
    calls: int = 0
    stock: int = 0
    """With `stock_between`, the bytes that PyTorch would have sent in the calls that mxcomm made."""
    stock_between: int = 0
    sent: int = 0
    sent_between: int = 0

    def __post_init__(self) -> None:
        self.by_peer = np.zeros((2, len(self.ranks)), np.int64)
        """The stock and the sent bytes of all other calls. Only the report knows the peers' domains."""
        self._samples: collections.deque[Tensor] = collections.deque(maxlen=_SAMPLES)
        self._next_sample = self._timeable = 0
        self._spans: collections.deque[tuple[torch.cuda.Event, torch.cuda.Event]] = collections.deque()
        self._seconds, self._timed = 0.0, 0

    def sample(self, tensor: Tensor) -> None:
        """Keeps some values, of ever fewer calls. Their errors are measured at the end."""
        if self.calls < self._next_sample or not stats.is_readable(tensor) or not tensors.is_packed(tensor):
            return
        self._next_sample = self.calls + self.calls // 4 + 1
        values = tensor.detach().view(-1)
        runs = max(1, min(_RUNS, len(values) // _RUN))
        spread = values.as_strided((runs, min(_RUN, len(values))), (len(values) // (runs * _RUN) * _RUN, 1))
        if len(values):
            self._samples.append(spread.clone(memory_format=torch.contiguous_format))

    def clock(self) -> Callable[[], None] | None:
        """Starts to time a call, or skips it. Call the result on the stream on which it has ended."""
        self._timeable += 1
        if self.device.type != "cuda":
            began = time.perf_counter()
            return lambda: self._add_time(time.perf_counter() - began)
        # The first call also connects the ranks.
        if self._timeable % _TIMED_ON_GPUS != 2 or torch.cuda.is_current_stream_capturing():
            return None
        self._collect()
        start = self._event()
        return lambda: self._spans.append((start, self._event()))

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _add_time(self, seconds: float) -> None:
        self._seconds += seconds
        self._timed += 1

    def _collect(self) -> None:
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self._add_time(start.elapsed_time(end) / 1e3)

    def account(self, codecs: Iterable[str], reads_gpu: bool) -> dict[str, Any]:
        errors: dict[str, float] = {}
        if reads_gpu or self.device.type != "cuda":
            self._collect()
            samples = [sample.cpu() for sample in self._samples]
            for codec in codecs if samples else ():
                # Each run counts alike, or a norm's ones would hide the error of small weights.
                error = float(torch.cat([stats.error(codec, s, 1) for s in samples]).nanmean())
                errors |= {} if math.isnan(error) else {codec: error}
        peers = [[self.ranks[i], *self.by_peer[:, i].tolist()] for i in np.flatnonzero(self.by_peer[0])]
        seconds = self._seconds * self._timeable / self._timed if self._timed else None
        counts = {
            name: getattr(self, name) for name in ("calls", "stock", "stock_between", "sent", "sent_between")
        }
        return counts | {"peers": peers, "seconds": seconds, "errors": errors, "device": self.device.type}


class Ledger:
    def __init__(self) -> None:
        self.rows: dict[tuple[Key, int, torch.device], Row] = {}
        """The number is the group's: several may have one description."""
        self.lock = threading.Lock()
        """Guards the rows' counts. A group's calls run on two threads."""

    def row(self, key: Key, group: int, device: torch.device, ranks: Callable[[], list[int]]) -> Row:
        return self.rows.get((key, group, device)) or self.rows.setdefault(
            (key, group, device), Row(ranks(), device)
        )
