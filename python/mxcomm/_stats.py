"""Counts each collective's bytes and samples its error."""

import dataclasses
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native, _settings, _traffic
from ._native import Piece

_SAMPLE_VALUES = 1 << 16
LOSSLESS = {torch.float32: "none", torch.bfloat16: "bf16", torch.float16: "fp16"}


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


class Stats(dict[str, CollectiveStats]):
    """Statistics by the name of the collective. It prints as a table."""

    def __str__(self) -> str:
        rows = [("collective", "calls", "raw bytes", "encoded bytes", "ratio", "error", "codec", "kernel")]
        for name, s in sorted(self.items()):
            ratio = f"{s.raw_bytes / s.encoded_bytes:.2f}" if s.encoded_bytes else "-"
            error = "-" if s.rel_error is None else f"{s.rel_error:.3f}"
            rows.append(
                (
                    name,
                    f"{s.calls:,}",
                    f"{s.raw_bytes:,}",
                    f"{s.encoded_bytes:,}",
                    ratio,
                    error,
                    s.codec,
                    s.kernel,
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclasses.dataclass
class _Tally:
    device: torch.device
    codec: str = ""
    calls: int = 0
    raw_bytes: int = 0
    encoded_bytes: int = 0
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
            if error.isfinite():
                self.error_sum += error.item()
                self.samples += 1


_lock = threading.Lock()
_tallies: dict[str, _Tally] = {}


def record(
    name: str, codec: str, src: Tensor, pieces: Sequence[Piece], raw_bytes: int, encoded_bytes: int
) -> None:
    """Counts one call, which sends these pieces of `src` with `codec`."""
    observable = src.dtype in LOSSLESS and not (src.is_cuda and torch.cuda.is_current_stream_capturing())
    with _lock:
        tally = _tallies.get(name) or _tallies.setdefault(name, _Tally(src.device))
        tally.device, tally.codec = src.device, codec
        tally.calls += 1
        tally.raw_bytes += raw_bytes
        tally.encoded_bytes += encoded_bytes
        every = _settings.current().sample_every
        if observable and every and codec not in ("none", LOSSLESS[src.dtype]):
            tally.calls_to_sample = min(tally.calls_to_sample, every) - 1
            if tally.calls_to_sample <= 0 and (filled := [p for p in pieces if p.rows and p.cols]):
                tally.calls_to_sample = every
                tally.collect(block=False)
                tally.waiting.append(_sample(codec, src, filled[tally.samples % len(filled)]))
    if observable:
        _traffic.offer(name, src, pieces)


def _sample(codec: str, src: Tensor, piece: Piece) -> tuple[Tensor, torch.cuda.Event | None]:
    """Measures the round trip of rows spread over a piece; on a GPU the result is valid after the event."""
    cols = min(piece.cols, _SAMPLE_VALUES)
    rows = min(piece.rows, _SAMPLE_VALUES // cols)
    piece = Piece(piece.offset, rows, cols, piece.stride * (piece.rows // rows))
    decoded = src.new_empty((rows, cols), dtype=torch.float32)
    data = _native.encode_pieces(codec, src, [piece])
    _native.decode_pieces(codec, decoded, data, [Piece(0, rows, cols, cols)])
    # The squares of small gradients would underflow in float32.
    signal = _native.view(src.detach(), piece).double()
    error = (decoded - signal).norm() / signal.norm()
    if not src.is_cuda:
        return error, None
    return error.to("cpu", non_blocking=True), torch.cuda.current_stream(src.device).record_event()


def stats(reset: bool = False) -> Stats:
    """Returns this process's bytes and sampled error for each collective, and starts anew if `reset`."""
    result = Stats()
    with _lock:
        for name, t in _tallies.items():
            t.collect(block=True)
            error = t.error_sum / t.samples if t.samples else None
            kernel = _native.kernel(t.device)
            result[name] = CollectiveStats(t.calls, t.raw_bytes, t.encoded_bytes, error, t.codec, kernel)
        if reset:
            _tallies.clear()
    return result
