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
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._compat.groups import World
from .._native import choices
from .._policy import auto, hardware, settings

# Rank 0 waits briefly for another rank to reach its end, since that one may be waiting for rank 0 in a
# collective. It waits longer for the accounts of those that have.
_TIME_TO_END, _TIME_TO_ACCOUNT = 3.0, 20.0
_ALL_QUESTIONS = 2**62

Account = dict[str, Any]


class JobStore:
    """Lasts as long as one default group."""

    def __init__(self, world: World) -> None:
        self._store = dist.PrefixStore(f"mxcomm/job of {world.size}", world.store)
        self.rank, self.size = world.rank, world.size
        self._answered = self._store.add("questions", 0)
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

    def of_attempt(self) -> dist.Store:
        """Returns keys that no earlier attempt has touched, provided that rank 0 has made its group."""
        self._store.wait(["attempt"], datetime.timedelta(seconds=_TIME_TO_END))
        return dist.PrefixStore(self._store.get("attempt").decode(), self._store)

    def ask(self, own: Callable[[], Account], delay: float) -> list[Account]:
        """Has the ranks renew their accounts, and returns the latest. They notice within `delay`."""
        accounts = {self.rank: own()}
        with contextlib.suppress(RuntimeError):  # The store may have gone with a rank or the launcher.
            question, store = self._store.add("questions", 1), self.of_attempt()
            others = [rank for rank in range(self.size) if rank != self.rank]

            def answers() -> int:
                return sum(int(mark) >= question for mark in _read(store, "answered", others))

            _count(answers, len(others), delay + _TIME_TO_END)
            accounts = _accounts(store, others) | accounts
        return [accounts[rank] for rank in sorted(accounts)]

    def answer(self, own: Callable[[], Account]) -> None:
        """Renews this rank's account, if a rank has asked since the last time."""
        if (question := int(self._store.get("questions"))) > self._answered:
            self._answered = question
            self._publish(self.of_attempt(), own(), question)

    def _publish(self, store: dist.Store, account: Account, question: int) -> None:
        store.set(f"account {self.rank}", json.dumps(account))
        store.set(f"answered {self.rank}", str(question))

    def collect(self, own: Callable[[], Account], patient: bool) -> list[Account]:
        """Gives rank 0 each rank's last account, or else its latest. The others get their own."""
        accounts = {}
        with contextlib.suppress(RuntimeError):
            (store := self.of_attempt()).add("ending", 1)
            accounts[self.rank] = own() | {"ended": True}
            self._publish(store, accounts[self.rank], _ALL_QUESTIONS)
            store.add("accounted", 1)
            if self.rank == 0:
                ending = _count(lambda: store.add("ending", 0), self.size, _TIME_TO_END if patient else 0)
                _count(lambda: store.add("accounted", 0), ending, _TIME_TO_ACCOUNT if patient else 0)
                accounts |= _accounts(store, range(1, self.size))
        return list(accounts.values()) or [own() | {"ended": True}]


def _read(store: dist.Store, name: str, ranks: Iterable[int]) -> list[bytes]:
    """Returns what those of the ranks have set that have. Getting a key that is not there would wait."""
    keys = [f"{name} {rank}" for rank in ranks]
    if keys and not store.check(keys):
        keys = [key for key in keys if store.check([key])]
    return store.multi_get(keys) if keys else []


def _accounts(store: dist.Store, ranks: Iterable[int]) -> dict[int, Account]:
    return {each["rank"]: each for each in map(json.loads, _read(store, "account", ranks))}


def _count(counter: Callable[[], int], wanted: int, seconds: float) -> int:
    """Returns a counter once it has reached `wanted`, or has stood still for so many seconds."""
    count, deadline = counter(), time.monotonic() + seconds
    while count < wanted and time.monotonic() < deadline:
        time.sleep(0.02)
        if (latest := counter()) != count:
            count, deadline = latest, time.monotonic() + seconds
    return count


@functools.cache
def label(device: torch.device) -> str:
    """Returns a text that is equal among the ranks of one domain."""
    stated = settings.domain(settings.current())
    device = device if device.type == "cuda" else torch.device("cpu")
    one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    answers = auto.Answers(device, lambda own: [own], lambda _: None, hardware.describe_once, logging.WARNING)
    return choices.label(stated, device, not one_host, answers.give)
