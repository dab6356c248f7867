"""How long a process group waits."""

import contextlib
import datetime
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .groups import backend_of


def seconds(group: Any, device: torch.device) -> float:
    """Returns what the group's backend gives a call, or PyTorch's default if it does not say."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return backend_of(group, device).options._timeout.total_seconds()  # type: ignore[no-any-return]
    return dist.constants.default_pg_timeout.total_seconds()


def getter(group: Any, device: torch.device) -> Callable[[], datetime.timedelta]:
    """Returns a quick way to read the timeout of a group's backend, which a script may change at any time."""
    return functools.partial(operator.attrgetter("options._timeout"), backend_of(group, device))
