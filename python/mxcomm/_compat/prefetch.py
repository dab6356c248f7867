"""Moves FSDP2's prefetches of gathers that hold the host, so that they still run beside compute.

FSDP starts a prefetch before it launches a unit's kernels, on a stream that waits for the unit before. A host
that waited there would leave the GPU idle for the whole gather. So in backward the prefetch comes after the
unit's kernels, and still before its reduction. In forward FSDP's plain gather is already in that place.
"""

import functools
from collections.abc import Callable
from typing import Any

from . import patch

_postponed: list[Callable[[], None]] = []


def _prefetch(stock: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    """The mark is that of the unit's latest gather, and so the same on all ranks."""
    records = getattr(group, "fsdp_params", None)
    if not records or not getattr(records[0], "_mxcomm_holds_host", False) or len(args) != 1:
        stock(group, *args, **kwargs)
    elif args == ("backward",):
        _postponed.append(functools.partial(stock, group, *args, **kwargs))


def _catch_up(*_: object) -> None:
    while _postponed:
        _postponed.pop(0)()


def watch() -> None:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    patch.wrap(FSDPParamGroup, "_prefetch_unshard", _prefetch)
    patch.before(FSDPParamGroup, "post_backward", _catch_up)
    patch.before(FSDPParamGroup, "finalize_backward", lambda *_: _postponed.clear())
