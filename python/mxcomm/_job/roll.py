"""Finds out whether all ranks of a group run under mxcomm. If some do not, its calls stay PyTorch's own.

A timeout cannot tell a rank without mxcomm from a slow one. So a roll call that fails is never an error, and
is repeated after stock calls, which every rank must have entered.
"""

import secrets
import time
import weakref

import torch.distributed as dist

from .._compat import groups

_ROLLS = 1, 8
"""The calls of a group before which its roll is called, counting those that a codec could serve."""
_PATIENCE, _PAUSE = 3.0, 0.005  # seconds


def call_roll(store: dist.Store, rank: int, size: int, patience: float) -> bool:
    """Says whether all ranks have come, and gives every rank the same answer.

    A rank gives up once nobody has come for `patience` seconds. The store may hold an earlier attempt's
    keys, so ranks sign under a token that rank 0 draws anew, and only rank 0 can find that all have.
    """
    if rank == 0:
        store.set("token", secrets.token_hex(8))
    signed, count, deadline = "", 0, time.monotonic() + patience
    while time.monotonic() < deadline:
        token = store.get("token").decode() if store.check(["token"]) else ""
        closed = bool(token) and store.check([f"{token}/verdict"])
        if closed and token == signed:
            break
        if token and not closed:  # A verdict from before this rank signed is an old one.
            latest, signed = store.add(f"{token}/present", int(token != signed)), token
            if rank == 0 and latest == size:
                return store.compare_set(f"{token}/verdict", "", "all") == b"all"
            if latest != count:
                count, deadline = latest, time.monotonic() + patience
        time.sleep(_PAUSE)
    return bool(signed) and store.compare_set(f"{signed}/verdict", "", "some") == b"all"


class Attendance:
    """What is known of the ranks, for as long as one default group lasts."""

    def __init__(self, world: groups.World | None, patience: float) -> None:
        """Calls the roll of the default group, which spares its subgroups theirs."""
        self.whole_job = world is not None and call_roll(
            dist.PrefixStore(f"mxcomm/roll of {world.size}", world.store), world.rank, world.size, patience
        )
        self._calls: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
        self._complete: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()

    def is_known_complete(self, group: dist.ProcessGroup) -> bool:
        """Needs no other rank, so it serves sends too. A trainer's group with a server is of another job."""
        return self.whole_job and groups.is_of_this_job(group)

    def is_complete(self, group: dist.ProcessGroup) -> bool:
        """The ranks that run under mxcomm ask before the same calls, and get the same answer."""
        if group in self._complete:
            return True
        calls = self._calls[group] = self._calls.get(group, 0) + 1
        complete = self.is_known_complete(group)
        if not complete and calls in _ROLLS and (store := groups.store(group)) is not None:
            keys = dist.PrefixStore(f"mxcomm/roll {calls}", store)
            complete = call_roll(keys, group.rank(), group.size(), _PATIENCE)
        if complete:
            self._complete.add(group)
        return complete

    def is_complete_now(self, group: dist.ProcessGroup) -> bool:
        """Is `is_complete` for a choice that cannot be changed later. It takes all its chances at once."""
        return any(self.is_complete(group) for _ in range(_ROLLS[-1]))

    def is_settled(self, group: dist.ProcessGroup) -> bool:
        return group in self._complete or self._calls.get(group, 0) >= _ROLLS[-1]
