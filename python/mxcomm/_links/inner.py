"""A group's inner groups: a communicator for this rank's domain, and one for its rail.

NCCL gives each peer of a communicator that spans hosts as few channels as its network peers get, and connects
even the peers that a call has no bytes for. On communicators of their own, the step inside a host has all of
NVLink, and a rank is connected only to its domain and its rail.
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from .._compat import groups, nccl, timeouts
from .._native.choices import Domains
from .._native.plan import DOMAIN, RAIL


def are_possible(parent: dist.ProcessGroup, device: torch.device, domains: Domains) -> bool:
    return domains.have_rails() and nccl.is_nccl(parent, device) and groups.store(parent) is not None


class InnerGroups:
    def __init__(self, parent: dist.ProcessGroup, device: torch.device, domains: Domains, token: str) -> None:
        """All of the parent's ranks call it together.

        Args:
            token: is the same on all of them, and new. A store can hold keys from before a restart.
        """
        rank, store = parent.rank(), groups.store(parent)
        assert store is not None
        number, domain = next((n, ranks) for n, ranks in enumerate(domains.members) if rank in ranks)
        place = domain.index(rank)
        rail = [ranks[place] for ranks in domains.members]
        self.parent_timeout = timeouts.getter(parent, device)
        self.timeout = self.parent_timeout()
        self.backends: dict[int, Any] = {}
        """By the level of a round."""
        for level, members, name in (DOMAIN, domain, f"domain {number}"), (RAIL, rail, f"rail {place}"):
            keys = dist.PrefixStore(f"mxcomm/{token}/{name}", store)
            self.backends[level] = nccl.connect(parent, device, keys, members, f"mxcomm {name} {token}")

    def follow_timeout(self) -> None:
        self.timeout = self.parent_timeout()
        for backend in self.backends.values():
            backend.set_timeout(self.timeout)

    def end(self, aborted: bool) -> None:
        """Frees the communicators: at once if `aborted`, and otherwise when their calls have ended."""
        while self.backends:
            _, backend = self.backends.popitem()
            if aborted:
                with contextlib.suppress(RuntimeError):  # The GPU itself may be the failure.
                    backend.abort()
            else:
                backend.shutdown()
