"""Sees where a script or a framework makes a GPU's stream wait, in Python."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import patch

Around = Callable[[], contextlib.AbstractContextManager[object]]


def watch(stream: torch.cuda.Stream, around: Around) -> Callable[[], None]:
    """Puts `around` around a stream's waits for events, streams and collectives. Returns what ends that."""

    def wait(is_streams: bool, stock: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = torch.cuda.current_stream(stream.device)
        if current != stream or (is_streams and owner != stream) or torch.cuda.is_current_stream_capturing():
            return stock(owner, *args, **kwargs)
        with around():
            return stock(owner, *args, **kwargs)

    with patch.all_or_none() as undo:
        patch.wrap(torch.cuda.Stream, "wait_event", functools.partial(wait, True))
        patch.wrap(dist.Work, "wait", functools.partial(wait, False))
    return undo
