"""Brings figures from a GPU to the host without waiting for the GPU.

Only the script's threads may come here. A query from any other would break a CUDA graph's capture.
"""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

_waiting: collections.deque[tuple[torch.cuda.Event, Callable[[], object]]] = collections.deque()


def after(event: torch.cuda.Event, then: Callable[[], object]) -> None:
    """Has `collect` call a function once the GPU has reached an event."""
    _waiting.append((event, then))


def on_host(tensor: Tensor, then: Callable[[Tensor], object]) -> None:
    """Gives `then` a tensor's values in host memory: now, or in a later `collect`."""
    if not tensor.is_cuda:
        then(tensor)
        return
    pinned = tensor.to("cpu", non_blocking=True)
    after(torch.cuda.current_stream(tensor.device).record_event(), lambda: then(pinned.clone()))


def collect(block: bool = False) -> None:
    while _waiting and (block or _waiting[0][0].query()):
        event, then = _waiting.popleft()
        if block:
            event.synchronize()
        then()
