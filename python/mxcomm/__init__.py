"""Compressed collective communication for PyTorch."""

from . import ddp, fsdp
from ._agreement import MismatchError
from ._all_to_all import all_to_all, all_to_all_single, pooled_all_to_all
from ._autograd import Pending
from ._codec import decode, encode
from ._feedback import ErrorFeedback
from ._native import kernel
from ._reduce import all_gather_into_tensor, all_reduce, reduce_scatter_tensor
from ._settings import Settings, configure
from ._stats import CollectiveStats, Stats, stats
from ._traffic import save_traffic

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
    "configure",
    "ddp",
    "decode",
    "encode",
    "fsdp",
    "kernel",
    "pooled_all_to_all",
    "reduce_scatter_tensor",
    "save_traffic",
    "stats",
]
