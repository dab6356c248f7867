"""Decides whether a codec serves a call of a target, and makes the calls that adapters have declared.

All ranks of a call must decide alike. So these decisions rest only on the options, on the tensor's type, on
sizes that all ranks know, and on roles that a framework gives alike on all of them.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._compat import groups, meshes, patch, pytorch, reasons, tap, works
from .._compat.request import Contents, Describe, Request
from .._core import control
from .._core.group import member
from .._core.kind import Collective
from .._observe import ledger
from .._observe.gradients import GradientErrors
from .._ops import buffers, changes, tapped
from .._ops.running_sum import RunningSum
from .._policy import names, settings
from .._policy.exact import Patterns
from .._policy.targets import BROADCASTS, GRADIENTS, WEIGHTS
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
        self._running_sums: weakref.WeakKeyDictionary[Contents, RunningSum] = weakref.WeakKeyDictionary()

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
            return self.trial.so_far() | {"kept": [], "outcome": "unfinished"}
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

    def serve_broadcast(self, target: str, request: Request) -> dist.Work | None:
        """Delta keeps every bit, so it needs no vote and no knowledge of what the tensor is."""
        if isinstance(what := self.route(request, target), Line):
            return self.meter.stock(request, target, what.row.key.reason)  # A line holds for one root.
        if (
            member(request.group).link(request.first.device).alone
            or not 0 <= request.peer < request.group.size()
        ):
            return request.stock()
        return self._send_changes(request, what, request.first, request.first)

    def _send_changes(self, request: Request, what: Collective, dst: Tensor, src: Tensor) -> dist.Work | None:
        if pytorch.is_capturing(src):
            return self.meter.stock(request, what.target, reasons.CAPTURE)
        return changes.make(request, what, dst, src)

    def serve(self, framework: str, request: Request, describe: Describe | None) -> dist.Work | None:
        """Makes a call that a framework's adapter has declared to hold gradients or weights."""
        target = WEIGHTS if request.name == "all_gather" else GRADIENTS
        if describe is None:
            if not self.options.observe and not self.is_small(request):
                made = f"{framework}'s {request.name} is made by {request.caller}"
                self.note(f"{made}, which is used in place of ours")
            return self.meter.stock(request, "", reasons.HOOK)
        lossless = self.options.codec(target) == names.DELTA
        if lossless:
            changes.read_as_halves(request)
        if isinstance(what := self.route(request, target), Line):
            if what.row.key.reason == reasons.SMALL and self.measures(target):
                return self._exactly(what, request, describe)
            return self.meter.stock_on(what, request)
        dst, src = tapped.joined(request.dst), tapped.joined(request.src)  # On CPUs, FSDP1 gives lists.
        if dst is None or src is None:
            return self.meter.stock(request, target, reasons.UNKNOWN)
        if lossless and not request.key:
            return self.meter.stock(request, "", reasons.KEPT)
        if lossless:
            return self._send_changes(request, what, dst, src)
        try:
            if isinstance(contents := describe(), str):
                return self.meter.stock(request, "" if contents == reasons.KEPT else target, contents)
            group = member(request.group)
            call = buffers.call_for(group, what, contents, self.patterns, dst, src)
        except patch.MissingError as error:
            self.note_unknown(f"{framework}'s traffic", error)
            return self.meter.stock(request, target, reasons.UNKNOWN)
        if call is None:
            return self._exactly(self.meter.line(request, target, reasons.EXACT), request, describe)
        request.encoded = True
        parameter, measure = contents.accumulates and contents.accumulates(), None
        if target == GRADIENTS:
            measure = self.gradient_errors.watch(request, contents, src, True, parameter is not None)
        if parameter is None:
            return _then(call(dst, src, request.async_op, None, False), measure, dst)
        running_sum = self._running_sums.setdefault(contents, RunningSum())
        running_sum.begin(request.group, src.device)
        put_back = running_sum.take_out(None, src, [parameter], what.factor * group.size)
        call(dst, src, False, None, False)
        if put_back is not None:
            put_back()
        return _then(None, measure, dst)

    def measures(self, target: str) -> bool:
        """Says whether a target's exact calls count in the error of the whole gradient."""
        return target == GRADIENTS and not self.switched_off(target)

    def _exactly(self, line: Line, request: Request, describe: Describe) -> dist.Work | None:
        dst, measure = tapped.joined(request.dst), None
        if self.measures(line.row.key.target) and dst is not None and not request.coalesced:
            with contextlib.suppress(patch.MissingError):
                if isinstance(contents := describe(), Contents):
                    measure = self.gradient_errors.watch(
                        request, contents, dst, False, bool(contents.accumulates)
                    )
        work = self.meter.stock_on(line, request)
        return work if dst is None else _then(work, measure, dst)


def _then(work: dist.Work | None, measure: Callable[[Tensor], None] | None, dst: Tensor) -> dist.Work | None:
    """Has a call's result measured once it is there, and before the framework can change it."""
    if measure is None:
        return work
    if work is None:
        return measure(dst)
    return works.Followed(work, [functools.partial(measure, dst)])
