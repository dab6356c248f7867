"""Gives the calls of the codec delta their bases."""

import functools
import json
import os
from collections.abc import Callable

import torch
from torch import Tensor

from .._links.backend import BackendLink
from .._links.link import Check
from .._native.bases import Bases, Budget
from .._native.plan import BROADCAST, Plan
from .._policy import names, settings
from .call import Lend
from .control import Messenger
from .group import Group
from .kind import Kind

_LAUNCHERS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE"
_SAMPLES = 4096  # that are copied from a GPU, for the library to choose among

budgets: dict[tuple[torch.device, int | None], Budget] = {}
"""All of a process's groups share one for each memory, and for each cap that has been set."""


class GroupBases:
    """A group's bases on one device, under one choice of their cap and place."""

    def __init__(self, limit: int | None, on_gpu: bool, generation: int) -> None:
        self.choice, self.generation = (limit, on_gpu), generation
        self._bases: Bases | None = None

    def open(self, group: Group, device: torch.device) -> Bases:
        if self._bases is None:
            limit, on_gpu = self.choice
            if (key := (device if on_gpu else torch.device("cpu"), limit)) not in budgets:
                if on_gpu and limit is None:
                    budgets[key] = Budget(torch.cuda.mem_get_info(device)[0] // 4, 1)
                else:
                    budgets[key] = Budget(limit, _ranks_on_host(group, device))
            self._bases = Bases(budgets[key], device, on_gpu, group.size)
        return self._bases


def _ranks_on_host(group: Group, device: torch.device) -> int:
    """Without a launcher's word, it is this rank's domain, or a rank for each GPU if those are more."""
    for name in _LAUNCHERS:
        if (text := os.environ.get(name, "").strip()).isdecimal() and int(text):
            return int(text)
    found = (ranks for domains in group.domains.values() for ranks in domains.members if group.rank in ranks)
    return max(1, torch.cuda.device_count() if device.type == "cuda" else 0, *map(len, found))


def lender(kind: Kind, sizes: list[int]) -> Lend:
    """Returns what precedes each call of a kind, on shards of these sizes."""
    group, device = kind.group, kind.device
    choice = settings.cache(kind.options), kind.options.cache_device == device.type == "cuda"
    if (kept := group.bases.get(device)) is None or kept.choice != choice:
        if kept is not None:  # Earlier calls would keep the old bases alive.
            group.calls.clear()
        kept = group.bases[device] = GroupBases(*choice, kept.generation + 1 if kept else 0)

    facts = {"dtype of values": kind.dtype, "values": max(sizes), "changes of the cache": kept.generation}
    if kind.what.pattern == BROADCAST:
        facts["root"] = sizes.index(max(sizes))
    # The host waits for the lengths anyway, so it may as well learn the outcome of the check.
    check, messenger = Check.ONCE if kind.check is Check.ONCE else Check.ON_HOST, Messenger(group, device)
    agreement = functools.partial(messenger.agreement, names.DELTA, kind.what.name, check, **facts)
    poll = functools.partial(messenger.poll, names.DELTA, kind.what.name, **facts)
    return _Lender(kept, messenger, agreement, poll, declared=check is Check.ONCE)


class _Lender:
    def __init__(
        self,
        kept: GroupBases,
        messenger: Messenger,
        agreement: Callable[[], Callable[[], None]],
        poll: Callable[[], Callable[[int], list[int]]],
        declared: bool,
    ) -> None:
        self._kept, self._messenger, self._declared = kept, messenger, declared
        # These are made once the group has its last link.
        self._agreement, self._ask = functools.cache(agreement), functools.cache(poll)
        self._settled = self._polled = False

    def __call__(self, plan: Plan, src: Tensor, key: int) -> tuple[Bases, bool]:
        group, values = self._messenger.group, None
        link = group.link(src.device)
        # A refused call must leave the bases as they were. With no key, a poll comes before any change.
        if (key or not link.threaded) and not self._settled:
            self._agreement()()
            self._settled = self._declared and not link.threaded  # That link compares such a call only once.
        if not key:
            values = src.detach().view(-1)
            values = values[:: len(values) // _SAMPLES | 1].cpu().contiguous() if src.is_cuda else values
        # A framework's gathers run beside its kernels, so the host must not wait for their decodes.
        asserts = self._declared and isinstance(link, BackendLink) and link.asserts
        bases, self._polled = self._kept.open(group, src.device), False
        bases.lend(plan, key, values, asserts, self._poll)
        # Ranks that take their keys in different orders poll at different calls, which only a link can tell.
        return bases, self._polled and not key

    def _poll(self, _: str, own: str) -> str:
        messenger, self._polled = self._messenger, True
        if messenger.group.link(messenger.device).alone:
            return f"[{own}]"
        return json.dumps(self._ask()(int(own)))
