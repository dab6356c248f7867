"""Recycles large CPU buffers.

The C allocator maps large blocks afresh and unmaps them on release, and faulting their pages in costs
several times more than decoding into them.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_SMALLEST = 1 << 18
_IDLE_BYTES = 1 << 30
_IDLE_BLOCKS = 32

# Oldest first. A finalizer can run inside any statement here, so a lock would deadlock; each of the
# deque's operations is atomic instead.
_idle: collections.deque[mmap.mmap] = collections.deque(maxlen=_IDLE_BLOCKS)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Is torch.empty, except that a large CPU tensor's storage cannot grow."""
    if device != _CPU or not _SMALLEST <= (size := math.prod(shape) * dtype.itemsize) <= _IDLE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # Eight sizes to each doubling, so that batches of varying size share blocks.
    grain = 1 << (size.bit_length() - 4)
    block = _take((size + grain - 1) // grain * grain)
    # The storage keeps the lease alive for as long as any tensor uses it.
    lease = memoryview(block)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=math.prod(shape)).resize_(tuple(shape))


def empty_bytes(size: int, device: torch.device) -> Tensor:
    """Is `empty` with less to do, for the workspace of every call."""
    if size < _SMALLEST or device != _CPU:
        return torch.empty(size, dtype=torch.uint8, device=device)
    return empty([size], torch.uint8, device)


def _take(size: int) -> mmap.mmap:
    for block in reversed(_idle.copy()):
        if len(block) == size:
            with contextlib.suppress(ValueError):  # Another thread took it.
                _idle.remove(block)
                return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _IDLE_BYTES:
            _idle.popleft()
