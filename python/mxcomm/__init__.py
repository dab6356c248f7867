"""Compressed collective communication for PyTorch."""

from ._agreement import MismatchError
from ._all_to_all import all_to_all, all_to_all_single, pooled_all_to_all
from ._autograd import Pending
from ._codec import decode, encode
from ._native import kernel
from ._settings import Settings, configure
from ._stats import CollectiveStats, Stats, stats
from ._traffic import save_traffic

__all__ = [
    "CollectiveStats",
    "MismatchError",
    "Pending",
    "Settings",
    "Stats",
    "all_to_all",
    "all_to_all_single",
    "configure",
    "decode",
    "encode",
    "kernel",
    "pooled_all_to_all",
    "save_traffic",
    "stats",
]
