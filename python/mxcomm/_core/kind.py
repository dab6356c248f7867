"""What calls have in common whatever their sizes, worked out once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat import pytorch
from .._links.agreement import Facts
from .._links.link import Check, Link
from .._native import choices, tensors
from .._native import plan as plans
from .._native.choices import Choice, Domains
from .._observe.ledger import Row
from .._policy import names, targets
from .._policy.settings import Settings, shared
from .group import Group


class Collective(NamedTuple):
    """What a call does, and what it is for."""

    name: str
    """In statistics and errors. Calls of one name are counted together."""
    pattern: int
    codec: str
    factor: float = 1.0
    feedback: bool = False
    target: str = targets.SCRIPT
    """With `reason`, which says why a call of a target is exact, it is the call's line in a job's report."""
    reason: str = ""
    check: Check | None = None
    """Takes the place of the setting `check`."""
    overlaps: bool = False
    """The call shares no memory or residual with its neighbours, and may run beside them."""


class Kind:
    """One collective on a group, for one pair of types, one device and one set of options."""

    def __init__(
        self,
        group: Group,
        what: Collective,
        types: tuple[torch.dtype, torch.dtype],
        device: torch.device,
        options: Settings,
        policy: Choice | None,
        **facts: Any,
    ) -> None:
        """`policy` holds after the warm-up, and is None for delta. Ranks must also agree on any `facts`."""
        (src, dst), codec = types, names.spelling_or_delta(what.codec)
        self.dtype, self.lossless = src, policy is None
        self.group, self.what, self.device, self.options = group, what, device, options
        self.link, self.place = group.link(device), tensors.locate(device)
        self.raw_stream = pytorch.raw_stream_getter(device)
        self.exchanges = what.pattern in (plans.EXCHANGE, plans.POOLED)
        self.verbatim = src not in tensors.DTYPES
        self.repeatable = options.enabled and (options.warmup > 0 or "stochastic" in codec)
        self.check = what.check or Check[options.check.upper()]
        self.sample_every = 0 if self.lossless else options.sample_every
        self.row: Row | None = None
        """Where the ledger counts the calls, unless they are mxcomm's own."""
        self.find_domains: Callable[[Kind], None] | None = None
        """Must be called, by all ranks together, before the next call runs."""

        facts |= {"collective": what.name, "codec": codec, "factor": what.factor, "feedback": what.feedback}
        self.facts = Facts({"dtype": src} | facts | shared(options))

        codes = (0, 0, src.itemsize) if self.verbatim else (tensors.DTYPES[src], tensors.dtype_code(dst), 0)
        rest = self.facts.digest, *codes, options.min_bytes, what.feedback, self.place[0]
        self._policies = policy and choices.fixed("none"), policy  # The requests hold only their handles.
        handles = (each.handle if each else 0 for each in self._policies)
        self._fields = [(what.pattern, group.rank, group.size, handle, *rest) for handle in handles]
        self.use(None, self.link)

    def use(self, domains: Domains | None, link: Link, inner: bool = False) -> None:
        """Plans later calls for these domains, which the group keeps alive, and for this link."""
        most = link.rounds.max_chunk * (link.widening if self.lossless else 1)
        rounds = link.rounds._replace(inner=inner, max_chunk=most)
        rest = *rounds, self.what.factor, domains.handle if domains else 0
        self.link, self.requests = link, [plans.CALL.pack(*fields, *rest) for fields in self._fields]
        """What the planner is told of a call in the warm-up, and of one after it."""
        self.find_domains = None
