"""Makes a barrier wait for our earlier calls, as gloo's waits for its own. Scripts rely on that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import works

Pending = Callable[[dist.ProcessGroup], Callable[[], None] | None]


@functools.cache
def watch(pending: Pending) -> torch.library.Library:
    """`pending` returns a wait for a group's calls so far, or None if it has had none."""
    barrier, monitored = torch.ops.c10d.barrier.default, torch.ops.c10d.monitored_barrier_.default

    def after_barrier(keys: Any, tensor: torch.Tensor, group: Any, *args: Any, **kwargs: Any) -> Any:
        wait = pending(dist.ProcessGroup.unbox(group))
        boxed = barrier.redispatch(keys & works.BELOW_OURS, tensor, group, *args, **kwargs)
        work = dist.Work.unbox(boxed)
        return boxed if wait is None or work is None else works.box(works.Followed(work, [wait]), True)

    def after_monitored(keys: Any, tensor: torch.Tensor, group: Any, *args: Any, **kwargs: Any) -> None:
        monitored.redispatch(keys & works.BELOW_OURS, tensor, group, *args, **kwargs)
        if wait := pending(dist.ProcessGroup.unbox(group)):
            wait()

    library = torch.library.Library("c10d", "IMPL")
    library.impl("barrier", after_barrier, "BackendSelect", with_keyset=True)
    library.impl("monitored_barrier_", after_monitored, "BackendSelect", with_keyset=True)
    return library
