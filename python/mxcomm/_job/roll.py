"""What the ranks of a job tell each other through its store, which adds no collective to the script's."""

import contextlib
import functools
import json
import logging
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from .._compat.groups import World
from .._native import choices
from .._policy import auto, hardware, settings

_PATIENCE = 120.0  # for ranks to start
_GRACE = 20.0  # for ranks to end


class Roll:
    """Lasts as long as one default group."""

    def __init__(self, world: World, occasion: int, options: str) -> None:
        """Raises if another rank has other options, since its calls would not match ours."""
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The launcher's store outlives a job.
        self._store = dist.PrefixStore(f"mxcomm/job/{restarts}/{occasion}", world.store)
        self.rank, self.size = world.rank, world.size
        self._complete = False
        first = self._store.compare_set("options", "", json.dumps([self.rank, options]))
        if (other := json.loads(first))[1] != options:
            raise RuntimeError(
                f"mxcomm: all ranks need the same options, but rank {other[0]} has `{other[1]}` "
                f"and rank {self.rank} has `{options}`"
            )
        self._store.add("started", 1)

    def check(self) -> None:
        """Raises unless every rank runs under mxcomm."""
        if not self._complete and (started := self._await("started", _PATIENCE)) < self.size:
            raise RuntimeError(
                f"mxcomm runs in only {started} of the job's {self.size} ranks. Start all of them with it, "
                "as `torchrun -m mxcomm` does, and not from the script; or call mxcomm.install() in each"
            )
        self._complete = True

    def is_one_domain(self, ranks: list[int] | None, device: torch.device) -> bool:
        """All of a group's ranks call it together."""
        if ranks is None or len(ranks) > self.size:
            return False
        self._store.set(f"domain/{device.type}/{self.rank}", label(device))
        keys = [f"domain/{device.type}/{rank}" for rank in ranks]
        self._store.wait(keys, dist.constants.default_pg_timeout)
        return len(set(self._store.multi_get(keys))) == 1

    def gather(self, account: dict[str, Any], patient: bool) -> list[dict[str, Any]]:
        """Gives rank 0 the accounts of the ranks that have ended."""
        accounts = [account]
        with contextlib.suppress(RuntimeError):  # The store may have gone with a rank or the launcher.
            if self.rank:
                self._store.set(f"account/{self.rank}", json.dumps(account))
                self._store.add("ended", 1)
                return []
            self._store.add("ended", 1)
            self._await("ended", _GRACE if patient else 0)
            keys = [key for rank in range(1, self.size) if self._store.check([key := f"account/{rank}"])]
            accounts += map(json.loads, self._store.multi_get(keys))
        return [] if self.rank else accounts

    def _await(self, counter: str, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while (count := self._store.add(counter, 0)) < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
        return count


@functools.cache
def label(device: torch.device) -> str:
    """Returns a text that is equal among the ranks of one domain."""
    stated = settings.current().domain.strip() or os.environ.get("MXCOMM_DOMAIN", "")
    device = device if device.type == "cuda" else torch.device("cpu")
    one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    answers = auto.Answers(device, lambda own: [own], lambda _: None, hardware.describe, logging.WARNING)
    return choices.label(stated, device, not one_host, answers.give)
