"""Samples of what calls send, and the errors that codecs make in them."""

import collections
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._compat import pytorch
from .._native import codec as codecs
from .._native import tensors
from .._native.tensors import Piece
from . import arrivals

_MEASURED_VALUES = 1 << 16
_EXACT = {torch.float32: "none", torch.bfloat16: "bf16", torch.float16: "fp16"}
# A sample that is kept is runs of whole groups, spread over its tensor.
_RUN, _RUNS, _KEPT = 512, 32, 16


def is_readable(src: Tensor) -> bool:
    return src.dtype in _EXACT and not pytorch.is_capturing(src)


def error(codec: str, signal: Tensor, dim: int | None = None) -> Tensor:
    """Returns the norm of a round trip's error over the signal's, in all or along one dimension."""
    coder, stream = codecs.Coder(codec, signal.shape, signal.dtype, signal.device), pytorch.raw_stream(signal)
    # It comes back in its own type, as on the peers. The squares of small gradients would underflow there.
    decoded, signal = coder.decode(coder.encode(signal, 0, stream), stream), signal.double()
    return (decoded - signal).norm(dim=dim) / signal.norm(dim=dim)  # type: ignore[no-any-return]


class Errors:
    """The errors of the codec in use, for the statistics. They are measured where the tensor is."""

    def __init__(self) -> None:
        self.sum, self.count = 0.0, 0
        # Results wait on the device, where reading them would stall the caller.
        self._waiting: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def measure(self, src: Tensor, codec: str, pieces: Sequence[Piece]) -> bool:
        """Measures the round trip of rows spread over one of the pieces, and says whether it could."""
        if not (pieces and is_readable(src)) or codec == _EXACT[src.dtype]:
            return False
        self.collect(block=False)
        piece = pieces[self.count % len(pieces)]
        cols = min(piece.cols, _MEASURED_VALUES)
        rows = min(piece.rows, _MEASURED_VALUES // cols)
        spread = Piece(piece.offset, rows, cols, piece.stride * (piece.rows // rows))
        measured, ready = error(codec, tensors.view(src.detach(), spread)), None
        if src.is_cuda:
            measured = measured.to("cpu", non_blocking=True)
            ready = torch.cuda.current_stream(src.device).record_event()
        self._waiting.append((measured, ready))
        return True

    def collect(self, block: bool) -> None:
        while self._waiting:
            measured, ready = self._waiting[0]
            if ready is not None and not ready.query():
                if not block:
                    return
                ready.synchronize()
            del self._waiting[0]
            # NaN is from a source that was not finite, or all zeros. Infinity is an overflow of our making.
            if not measured.isnan():
                self.sum += measured.item()
                self.count += 1


def spread(tensor: Tensor, run: int, runs: int) -> Tensor | None:
    """Copies up to so many runs of values from all over a tensor, if the kernels can read it."""
    if tensor.layout is not torch.strided or not (is_readable(tensor) and tensors.is_packed(tensor)):
        return None
    if not len(values := tensor.detach().view(-1)):
        return None
    runs = max(1, min(runs, len(values) // run))
    taken = values.as_strided((runs, min(run, len(values))), (len(values) // (runs * run) * run, 1))
    return taken.clone(memory_format=torch.contiguous_format)


class Values:
    """Values of ever fewer calls, on which a job's report tries every codec."""

    def __init__(self) -> None:
        self.due = 0
        """The number of the next call to sample."""
        self._new: collections.deque[Tensor] = collections.deque(maxlen=_KEPT)
        self._kept: collections.deque[tuple[Tensor, dict[str, Tensor]]] = collections.deque(maxlen=_KEPT)

    def keep(self, tensor: Tensor, call: int) -> None:
        self.due = call + call // 4 + 1
        if (sample := spread(tensor, _RUN, _RUNS)) is not None:
            if sample.is_cuda:
                self._new.append(sample)
            else:
                self._kept.append((sample, {}))

    def fetch(self) -> None:
        """Starts to bring the samples from a GPU. `keep` does not, since it can run behind a receive."""
        while self._new:
            arrivals.on_host(self._new.popleft(), lambda sample: self._kept.append((sample, {})))

    def errors(self, names: Iterable[str]) -> dict[str, float]:
        kept, found = list(self._kept), dict[str, float]()
        for codec in names if kept else ():
            for sample, known in kept:
                if codec not in known:
                    # Each run counts alike, or a norm's ones would hide the error of small weights.
                    known[codec] = error(codec, sample, 1)
            mean = float(torch.cat([known[codec] for _, known in kept]).nanmean())
            found |= {} if math.isnan(mean) else {codec: mean}
        return found
