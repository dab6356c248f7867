"""What calls have in common whatever their sizes, worked out once."""

import functools
from typing import Any, NamedTuple

import torch

from .._links.agreement import Facts
from .._links.link import Check, Link
from .._native import choices, tensors
from .._native import plan as plans
from .._native.choices import Choice
from .._native.layout import Layout
from .._native.plan import Plan
from .._policy import names
from .._policy.settings import Settings, shared
from .group import Group


class Collective(NamedTuple):
    """What a call does."""

    name: str
    """In statistics and errors. Calls of one name are counted together."""
    pattern: int
    codec: str
    factor: float = 1.0
    feedback: bool = False


class Kind:
    """One collective on a group, for one pair of types, one device and one set of options."""

    def __init__(
        self,
        group: Group,
        what: Collective,
        types: tuple[torch.dtype, torch.dtype],
        device: torch.device,
        options: Settings,
        policy: Choice,
        **facts: Any,
    ) -> None:
        """`policy` holds after the warm-up. Ranks must also agree on any further `facts`."""
        (src, dst), codec = types, names.spelling(what.codec)
        self.group, self.what, self.options = group, what, options
        self.link, self.place = group.link(device), tensors.locate(device)
        self.exchanges = what.pattern in (plans.EXCHANGE, plans.POOLED)
        self.verbatim = src not in tensors.DTYPES
        self.repeatable = options.enabled and (options.warmup > 0 or "stochastic" in codec)
        self.check = Check[options.check.upper()]

        facts |= {"collective": what.name, "codec": codec, "factor": what.factor, "feedback": what.feedback}
        self.facts = Facts({"dtype": src} | facts | shared(options))

        codes = (0, 0, src.itemsize) if self.verbatim else (tensors.DTYPES[src], tensors.dtype_code(dst), 0)
        rest = self.facts.digest, *codes, options.min_bytes, what.feedback, self.place[0]
        self._policies = choices.fixed("none"), policy  # The calls hold only their handles.
        self._fields = [(what.pattern, group.rank, group.size, each.handle, *rest) for each in self._policies]
        self.divide(None)
        self.knows_domains = False
        # A model has hundreds of buckets, which come again. An exchange's splits seldom do.
        self._plans = functools.lru_cache(maxsize=8 if self.exchanges else 1024)(Plan)

    def divide(self, domains: Choice | None, link: Link | None = None) -> None:
        """Plans later calls for these domains, which the group keeps alive, and perhaps for another link."""
        self.link = link or self.link
        rest = *self.link.rounds, self.what.factor, domains.handle if domains else 0
        self._calls = [plans.CALL.pack(*fields, *rest) for fields in self._fields]
        self.knows_domains = True

    def plan(self, send: Layout, recv: Layout, earlier: int) -> Plan:
        """Plans the call that follows so many earlier ones."""
        words = send.words()
        return self._plans(
            self._calls[earlier >= self.options.warmup], words, words if recv == send else recv.words()
        )
