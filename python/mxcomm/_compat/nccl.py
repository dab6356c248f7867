"""NCCL communicators that only some ranks of a group make, which `new_group` does not allow."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import groups

_SETTINGS = "is_high_priority_stream", "_timeout"


def is_nccl(group: Any, device: torch.device) -> bool:
    """Is true of the backends nccl, nccl2 and nccl-lazy, also where RCCL stands in for NCCL."""
    return type(groups.backend_of(group, device)).__name__.startswith("ProcessGroupNCCL")


def connect(
    parent: dist.ProcessGroup, device: torch.device, store: dist.Store, members: Sequence[int], name: str
) -> Any:
    """Returns a backend like the parent's, among some of the parent's ranks. Those call it together.

    It is PyTorch's own object, so PyTorch's watchdog times its calls.
    """
    like = groups.backend_of(parent, device)
    options: Any = dist.ProcessGroupNCCL.Options()
    for setting in _SETTINGS:
        setattr(options, setting, getattr(like.options, setting))
    job_ranks = groups.global_ranks(parent) or range(parent.size())
    options.global_ranks_in_group, options.group_name = [job_ranks[rank] for rank in members], name
    arguments = store, members.index(parent.rank()), len(members), options
    if type(like).__name__ == "ProcessGroupNCCL":
        backend = type(like)(*arguments)
    else:  # The later implementations take their device when they are made.
        backend = type(like)(*arguments, device)
    backend.eager_connect_single_device(device)
    return backend
