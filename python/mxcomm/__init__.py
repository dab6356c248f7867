"""Compressed collective communication for PyTorch."""

from . import _released, ddp, fsdp, functional  # noqa: F401
from ._compat.named import traffic
from ._core.feedback import ErrorFeedback
from ._job.install import inherit as _inherit
from ._job.install import install, report
from ._links.agreement import MismatchError
from ._native.codec import kernel
from ._observe.stats import CollectiveStats, Stats, stats
from ._observe.traffic import save_traffic
from ._ops.all_to_all import all_to_all, all_to_all_single, pooled_all_to_all
from ._ops.autograd import Pending
from ._ops.changes import broadcast
from ._ops.codec import decode, encode
from ._ops.reduce import all_gather_into_tensor, all_reduce, reduce_scatter_tensor
from ._policy.settings import Settings, configure

__all__ = [
    "CollectiveStats",
    "ErrorFeedback",
    "MismatchError",
    "Pending",
    "Settings",
    "Stats",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "broadcast",
    "configure",
    "ddp",
    "decode",
    "encode",
    "fsdp",
    "functional",
    "install",
    "kernel",
    "pooled_all_to_all",
    "reduce_scatter_tensor",
    "report",
    "save_traffic",
    "stats",
    "traffic",
]

# Pickles then name these, and no private module.
for _public in (CollectiveStats, ErrorFeedback, MismatchError, Settings, Stats):
    _public.__module__ = __name__

_inherit()
