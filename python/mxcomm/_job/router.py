"""Decides whether a codec serves a call of a target.

All ranks of a call must decide alike. So these decisions rest only on the options, on the tensor's type, on
sizes that all ranks know, and on roles that a framework gives alike on all of them.
"""

import logging
import weakref
from collections.abc import Container, Hashable, Iterable
from typing import Any

import torch.distributed as dist

from .._compat import groups, meshes, reasons, tap
from .._compat.request import Request
from .._core import control
from .._core.group import member
from .._core.kind import Collective
from .._observe import ledger
from .._observe.gradients import GradientErrors
from .._ops import buffers, tapped
from .._policy import names, settings
from .._policy.exact import Patterns
from .._policy.targets import BROADCASTS
from .meter import Line, Meter
from .observer import Observer
from .options import Options
from .roll import Attendance
from .steps import Steps
from .store import JobStore
from .trial import Trial

Route = Collective | Line
"""What mxcomm makes of a call, or how it counts one that it leaves to PyTorch."""

_MOST_ROUTES = 4096
_log = logging.getLogger("mxcomm")


class Router:
    def __init__(self, options: Options) -> None:
        self.options, self.patterns, self.meter = options, Patterns(options.exact), Meter()
        self.meter.observer = Observer(options.codec) if options.observe else None
        self.steps = Steps(lambda target: self.options.codec(target) != "none")
        self.gradient_errors = GradientErrors()
        self.trial: Trial | None = None
        self.store: JobStore | None = None
        self.attendance = Attendance(None, 0)
        self.notes: list[str] = []
        self.spared: set[str] = set()
        """The mesh dimensions whose gradients or weights were exact because `none` is their codec."""
        self._routes: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Hashable, Route]]
        self._routes = weakref.WeakKeyDictionary()

    def adopt(self, options: Options) -> None:
        """Takes the script's own options in place of those that the process has inherited."""
        self.options, self.patterns = options, Patterns(options.exact)
        self._routes.clear()
        if self.meter.observer is not None:
            self.meter.observer.stop()
        self.meter.observer = Observer(options.codec) if options.observe else None

    def see_names(self, names: Iterable[str]) -> None:
        """Takes parameters' names, so that the report knows which patterns have matched."""
        self.patterns.match_any(names)

    def note(self, text: str, on_any_rank: bool = False) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if on_any_rank or self.store is None or self.store.rank == 0:
                _log.warning("mxcomm: %s", text)

    def note_unknown(self, what: str, error: Exception) -> None:
        self.note(f"{what} stays exact, because {error}")

    def is_complete(self, group: dist.ProcessGroup) -> bool:
        """Says whether all of a group's ranks run under mxcomm. Those that do ask together."""
        complete = self.attendance.is_complete(group)
        if not complete and self.attendance.is_settled(group):
            self.note(
                f"the group {meshes.describe(group)} is left to PyTorch: {reasons.ABSENT}", on_any_rank=True
            )
        return complete

    def switched_off(self, target: str) -> str:
        """Returns the reason why all of a target's traffic is exact, if there is one."""
        if self.options.observe:
            return reasons.OBSERVED
        return reasons.NOT_CHOSEN if self.options.codec(target) == "none" else ""

    def is_small(self, request: Request) -> bool:
        values = 0
        for tensor in request.whole:
            values += tensor.numel()
        return values * request.first.itemsize < self.options.min_bytes

    def obstacle(self, request: Request, target: str) -> str:
        """Returns the reason, known alike to all ranks, why a call of a target is exact, if there is one."""
        if not tapped.is_encodable(request):
            return reasons.TYPE
        if request.factor is None:
            return reasons.OPERATION
        if request.several or (tap.in_batch() and request.name in (*tapped.PATTERNS, "broadcast")):
            return reasons.SEVERAL
        if request.name != "all_to_all" and self.is_small(request):
            return reasons.SMALL
        return self.switched_off(target) or ("" if settings.current().enabled else reasons.NOT_CHOSEN)

    def turn(self, group: dist.ProcessGroup, channel: str, target: str) -> Container[str] | None:
        """Counts a call for the trial, and returns the targets that it compresses now. None stands for all.

        Args:
            channel: names calls that the ranks at their ends all come here with, and in one order.
            target: is "" if this rank would keep the call exact anyway.
        """
        if not self.options.trial_steps or not groups.is_of_this_job(group):
            return None
        if self.trial is None:
            return ()
        if target:
            self.trial.see(target)
        return self.trial.count(f"{group.group_name} {channel}")

    def why_left_out(self) -> str:
        return reasons.ABSENT if self.trial is None else self.trial.reason

    def waits_its_turn(self, group: dist.ProcessGroup, channel: str, target: str) -> bool:
        return (compressed := self.turn(group, channel, target)) is not None and target not in compressed

    def trial_so_far(self) -> dict[str, Any] | None:
        if self.trial is None:
            return None
        if (verdict := self.trial.verdict) is None:
            return self.trial.so_far()
        by_topology = reasons.ONE_DOMAIN, reasons.FAST_NETWORK
        unnamed = {row.key.target for row in list(ledger.rows.values()) if row.key.reason in by_topology}
        return verdict | {"options": self.options.keeping(verdict["kept"], unnamed)}

    def route(self, request: Request, target: str, overlaps: bool = False) -> Route:
        """Says what becomes of a framework's call. It is asked once for each call."""
        route = self._known_route(request, target, overlaps)
        if not isinstance(route, Line) and self.waits_its_turn(request.group, target, target):
            return self.meter.line(request, target, self.why_left_out())
        return route

    def _known_route(self, request: Request, target: str, overlaps: bool) -> Route:
        """Decides on a framework's call. That is done once, by all ranks together, for each size and type."""
        first = request.first
        if first.is_sparse or request.several or tap.in_batch():  # Its size does not say what it is.
            return self._decide(request, target, overlaps)
        routes = self._routes.get(request.group) or self._routes.setdefault(request.group, {})
        form = first.numel(), first.dtype, first.device
        signature = request.name, target, form, request.factor, overlaps, settings.version
        if (route := routes.get(signature)) is None:
            if len(routes) >= _MOST_ROUTES:
                routes.clear()
            route = self._decide(request, target, overlaps)
            is_absent = isinstance(route, Line) and route.row.key.reason == reasons.ABSENT
            if not is_absent or self.attendance.is_settled(request.group):
                routes[signature] = route
        return route

    def _decide(self, request: Request, target: str, overlaps: bool) -> Route:
        if reason := self.obstacle(request, target) or self._obstacle_in_group(request, target):
            return self.meter.line(request, target, reason)
        assert request.factor is not None
        name, pattern = f"{target}.{request.name}", buffers.PATTERNS[request.name]
        if (codec := self.options.codec(target)) != names.DELTA and request.name == "broadcast":
            return self.meter.line(request, target, reasons.ONLY_DELTA)
        if target == BROADCASTS:  # No framework vouches that all ranks make this call alike.
            return Collective(name, pattern, codec, target=target)
        return buffers.declared(name, pattern, codec, request.factor, target=target, overlaps=overlaps)

    def _obstacle_in_group(self, request: Request, target: str) -> str:
        for name in meshes.names.get(request.group, ()):
            if self.options.compress.get(name) == "none":
                self.spared.add(name)
                return reasons.NOT_CHOSEN
        if not self.is_complete(request.group):
            return reasons.ABSENT
        if target in self.options.compress or not request.first.is_cuda:
            return ""
        if control.is_one_domain(group := member(request.group), request.first.device):
            return reasons.ONE_DOMAIN
        return reasons.FAST_NETWORK if control.has_fast_network(group, request.first.device) else ""
