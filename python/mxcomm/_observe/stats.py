"""Counts each collective's bytes and samples its error."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._compat import pytorch
from .._native import codec as codecs
from .._native import tensors
from .._native.tensors import Piece
from . import text, traffic

_SAMPLE_VALUES = 1 << 16
_EXACT = {torch.float32: "none", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclasses.dataclass(frozen=True)
class CollectiveStats:
    """What this process has sent to other ranks through one collective."""

    calls: int
    raw_bytes: int
    """Bytes before encoding, in the tensor's own type."""
    encoded_bytes: int
    rel_error: float | None
    """The mean, over the sampled calls that were compressed, of the error's norm over the signal's."""
    codec: str
    """The latest call's."""
    kernel: str
    between_bytes: int = 0
    """The part of `encoded_bytes` that went to other domains. The rest stayed inside this rank's."""
    stock_between_bytes: int = 0
    """This rank's share of what PyTorch would send between the same domains; for reductions, in a ring."""
    route: str = dataclasses.field(default="", compare=False)
    """The latest call's: "shared memory", "network" for gloo, both, "peer memory", or another "backend"."""


class Stats(dict[str, CollectiveStats]):
    """Statistics by the name of the collective. It prints as a table."""

    def __str__(self) -> str:
        def sizes(raw: int, encoded: int) -> list[str]:
            return [f"{raw:,}", f"{encoded:,}", f"{raw / encoded:.2f}" if encoded else "-"]

        rows = [["collective", "calls", "raw bytes", "encoded bytes", "ratio", "error", "codec", "kernel"]]
        rows[0].append("route")
        if divided := any(0 < s.between_bytes < s.encoded_bytes for s in self.values()):
            rows[0] += ["inside", "between domains: stock", "ours", "ratio"]
        for name, s in sorted(self.items()):
            error = "-" if s.rel_error is None else f"{s.rel_error:.3f}"
            rows.append(
                [
                    name,
                    f"{s.calls:,}",
                    *sizes(s.raw_bytes, s.encoded_bytes),
                    error,
                    s.codec,
                    s.kernel,
                    s.route,
                ]
            )
            if divided:
                inside = s.encoded_bytes - s.between_bytes
                rows[-1] += [f"{inside:,}", *sizes(s.stock_between_bytes, s.between_bytes)]
        return text.aligned(rows)


class Sent(Protocol):
    """What one call sends to other ranks."""

    @property
    def sent_values(self) -> int: ...
    @property
    def sent_bytes(self) -> int: ...
    @property
    def stock_between_values(self) -> int: ...
    @property
    def between_bytes(self) -> int: ...
    @property
    def encodes(self) -> int: ...
    @property
    def traffic(self) -> tuple[str, Sequence[Piece]]:
        """The codec, and the pieces of the source. They are slow to get, and seldom needed."""


class Unencoded(NamedTuple):
    """A plan's traffic, when PyTorch's own collective sends it instead."""

    plan: Sent
    value_bytes: int
    encodes: int = 0

    @property
    def sent_values(self) -> int:
        return self.plan.sent_values

    @property
    def sent_bytes(self) -> int:
        return self.plan.sent_values * self.value_bytes

    @property
    def stock_between_values(self) -> int:
        return self.plan.stock_between_values

    @property
    def between_bytes(self) -> int:
        return self.plan.stock_between_values * self.value_bytes

    @property
    def traffic(self) -> tuple[str, Sequence[Piece]]:
        return self.plan.traffic


@dataclasses.dataclass
class _Tally:
    latest: Sent
    device: torch.device
    dtype: torch.dtype
    route: str = ""
    calls: int = 0
    raw_bytes: int = 0
    encoded_bytes: int = 0
    between_bytes: int = 0
    stock_between_bytes: int = 0
    calls_to_sample: int = 0
    # Samples wait on the device, where reading them would stall the caller.
    waiting: list[tuple[Tensor, torch.cuda.Event | None]] = dataclasses.field(default_factory=list)
    error_sum: float = 0.0
    samples: int = 0

    def collect(self, block: bool) -> None:
        while self.waiting:
            error, ready = self.waiting[0]
            if ready is not None and not ready.query():
                if not block:
                    return
                ready.synchronize()
            del self.waiting[0]
            # NaN is from a source that was not finite, or all zeros. Infinity is an overflow of our making.
            if not error.isnan():
                self.error_sum += error.item()
                self.samples += 1


_lock = threading.Lock()
_tallies: dict[str, _Tally] = {}


def record(name: str, sent: Sent, src: Tensor, sample_every: int, route: str = "backend") -> None:
    """Counts one call. `src` is packed, and has not been overwritten yet."""
    with _lock:
        tally = _tallies.get(name) or _tallies.setdefault(name, _Tally(sent, src.device, src.dtype))
        tally.latest, tally.device, tally.dtype, tally.route = sent, src.device, src.dtype, route
        tally.calls += 1
        tally.raw_bytes += sent.sent_values * src.itemsize
        tally.encoded_bytes += sent.sent_bytes
        tally.between_bytes += sent.between_bytes
        tally.stock_between_bytes += sent.stock_between_values * src.itemsize
        if sample_every and sent.encodes:
            tally.calls_to_sample = min(tally.calls_to_sample, sample_every) - 1
            if tally.calls_to_sample <= 0 and is_readable(src):
                codec, pieces = sent.traffic
                if pieces and codec != _EXACT[src.dtype]:
                    tally.calls_to_sample = sample_every
                    tally.collect(block=False)
                    tally.waiting.append(_sample(codec, src, pieces[tally.samples % len(pieces)]))
    if traffic.is_wanted(name) and is_readable(src):
        traffic.save(name, src, sent.traffic[1])


def is_readable(src: Tensor) -> bool:
    return src.dtype in _EXACT and not (src.is_cuda and torch.cuda.is_current_stream_capturing())


def _sample(codec: str, src: Tensor, piece: Piece) -> tuple[Tensor, torch.cuda.Event | None]:
    """Measures the round trip of rows spread over a piece; on a GPU the result is valid after the event."""
    cols = min(piece.cols, _SAMPLE_VALUES)
    rows = min(piece.rows, _SAMPLE_VALUES // cols)
    signal = tensors.view(src.detach(), Piece(piece.offset, rows, cols, piece.stride * (piece.rows // rows)))
    measured = error(codec, signal)
    if not src.is_cuda:
        return measured, None
    return measured.to("cpu", non_blocking=True), torch.cuda.current_stream(src.device).record_event()


def error(codec: str, signal: Tensor, dim: int | None = None) -> Tensor:
    """Returns the norm of a round trip's error over the signal's, in all or along one dimension."""
    coder, stream = codecs.Coder(codec, signal.shape, signal.dtype, signal.device), pytorch.raw_stream(signal)
    # It comes back in its own type, as on the peers. The squares of small gradients would underflow there.
    decoded, signal = coder.decode(coder.encode(signal, 0, stream), stream), signal.double()
    return (decoded - signal).norm(dim=dim) / signal.norm(dim=dim)  # type: ignore[no-any-return]


def stats(reset: bool = False) -> Stats:
    """Returns this process's bytes and sampled error for each collective, and starts anew if `reset`."""
    result = Stats()
    with _lock:
        for name, t in _tallies.items():
            t.collect(block=True)
            error = t.error_sum / t.samples if t.samples else None
            codec, kernel = t.latest.traffic[0] if t.dtype in _EXACT else "raw", codecs.kernel(t.device)
            result[name] = CollectiveStats(
                t.calls,
                t.raw_bytes,
                t.encoded_bytes,
                error,
                codec,
                kernel,
                t.between_bytes,
                t.stock_between_bytes,
                t.route,
            )
        if reset:
            _tallies.clear()
    return result
