"""What the ranks of a job tell each other through its store, which adds no collective to the script's.

A launcher's store outlives a restart, and the ranks cannot tell how many there have been: each host counts
only its own. So every key here means the same if an earlier attempt left it.
"""

import contextlib
import datetime
import functools
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._compat.groups import World
from .._native import choices
from .._policy import auto, hardware, settings

# Rank 0 waits briefly for another rank to reach its end, since that one may be waiting for rank 0 in a
# collective. It waits longer for the accounts of those that have.
_TIME_TO_END, _TIME_TO_ACCOUNT = 3.0, 20.0

Account = dict[str, Any]


class JobStore:
    """Lasts as long as one default group."""

    def __init__(self, world: World) -> None:
        self._store = dist.PrefixStore(f"mxcomm/job of {world.size}", world.store)
        self.rank, self.size = world.rank, world.size
        if self.rank == 0:
            self._store.set("attempt", secrets.token_hex(8))

    def compare(self, occasion: str, options: str) -> None:
        """Raises if another rank has other options, since its calls would not match ours."""
        first = self._store.compare_set(f"options {occasion}", "", json.dumps([self.rank, options]))
        if (other := json.loads(first))[1] != options:
            raise RuntimeError(
                f"mxcomm: all ranks need the same options, but rank {other[0]} has `{other[1]}` "
                f"and rank {self.rank} has `{options}`"
            )

    def collect(self, own: Callable[[], Account], patient: bool) -> list[Account]:
        """Gives rank 0 the accounts of the ranks that have ended, and the others nothing."""
        accounts = {}
        with contextlib.suppress(RuntimeError):  # The store may have gone with a rank or the launcher.
            self._store.wait(["attempt"], datetime.timedelta(seconds=_TIME_TO_END))
            store = dist.PrefixStore(self._store.get("attempt").decode(), self._store)
            store.add("ending", 1)
            accounts[self.rank] = own()
            if self.rank:
                store.append("accounts", json.dumps(accounts[self.rank]) + "\n")  # type: ignore[attr-defined]
                store.add("accounted", 1)
                return []
            ending = _count(store, "ending", self.size, _TIME_TO_END if patient else 0)
            if _count(store, "accounted", ending - 1, _TIME_TO_ACCOUNT if patient else 0):
                accounts |= {
                    each["rank"]: each for each in map(json.loads, store.get("accounts").splitlines())
                }
        return [] if self.rank else list(accounts.values()) or [own()]


def _count(store: dist.Store, counter: str, wanted: int, seconds: float) -> int:
    """Returns a counter once it has reached `wanted`, or has stood still for so many seconds."""
    count, deadline = store.add(counter, 0), time.monotonic() + seconds
    while count < wanted and time.monotonic() < deadline:
        time.sleep(0.02)
        if (latest := store.add(counter, 0)) != count:
            count, deadline = latest, time.monotonic() + seconds
    return count


@functools.cache
def label(device: torch.device) -> str:
    """Returns a text that is equal among the ranks of one domain."""
    stated = settings.domain(settings.current())
    device = device if device.type == "cuda" else torch.device("cpu")
    one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    answers = auto.Answers(device, lambda own: [own], lambda _: None, hardware.describe, logging.WARNING)
    return choices.label(stated, device, not one_host, answers.give)
