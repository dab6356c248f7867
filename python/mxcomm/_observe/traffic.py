"""Saves what a running job sends, for `mxcomm savings`."""

import collections
import dataclasses
import os
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from .._native.tensors import Piece, view
from . import samples


@dataclasses.dataclass
class _Request:
    folder: Path
    calls: int
    max_bytes: int
    saved: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


_lock = threading.Lock()
request: _Request | None = None


def save_traffic(folder: str | os.PathLike[str], *, calls: int = 1, max_bytes: int = 256 << 20) -> None:
    """Saves what this rank next sends through each collective, before encoding.

    Each call becomes `folder/COLLECTIVE.rankR.N.safetensors`, which replaces a file of that name. Ranks
    need not agree on saving, and it also works while compression is switched off.

    Args:
        folder: made if it does not exist.
        calls: how many calls of each collective to save; 0 stops.
        max_bytes: a larger call is cut to this size.
    """
    global request
    if calls < 0 or max_bytes < 4:
        raise ValueError(f"mxcomm: cannot save {calls} calls of at most {max_bytes} bytes")
    path = Path(folder).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()  # Fail here, not in the middle of a step.
    request = _Request(path, calls, max_bytes)


def is_wanted(name: str, src: Tensor) -> bool:
    return request is not None and request.saved[name] < request.calls and samples.is_readable(src)


def save(name: str, src: Tensor, pieces: Sequence[Piece]) -> None:
    """Saves the pieces of one call that `is_wanted`."""
    assert request is not None
    with _lock:
        tensors = _gather(name, src.detach(), pieces, request.max_bytes // src.element_size())
        if not tensors:
            return
        rank = dist.get_rank() if dist.is_initialized() else 0
        path = request.folder / f"{name}.rank{rank}.{request.saved[name]}.safetensors"
        request.saved[name] += 1
    try:
        with tempfile.TemporaryDirectory(dir=request.folder) as scratch:
            partial = Path(scratch, path.name)
            partial.write_bytes(safetensors.torch.save(tensors))
            partial.replace(path)
    except OSError as error:
        # Raising would leave the peers waiting in this collective.
        warnings.warn(f"mxcomm could not save {path}: {error}", stacklevel=2)


def _gather(name: str, src: Tensor, pieces: Sequence[Piece], room: int) -> dict[str, Tensor]:
    """Makes one matrix for each width, so that groups fall in the file as they do on the wire."""
    widths: dict[int, list[Tensor]] = {}
    for piece in pieces:
        cols = min(piece.cols, room) if piece.rows == 1 or not widths else piece.cols
        rows = min(piece.rows, room // cols) if cols else 0
        if rows:
            widths.setdefault(cols, []).append(view(src, piece)[:rows, :cols].cpu())
            room -= rows * cols
    return {name if len(widths) == 1 else f"{name}.width{cols}": torch.cat(v) for cols, v in widths.items()}
