"""Decides whether a codec serves a call of a target, and makes the calls that adapters have declared.

All ranks of a call must decide alike. So these decisions rest only on the options, on the tensor's type, on
sizes that all ranks know, and on roles that a framework gives alike on all of them.
"""

import logging
import weakref
from collections.abc import Hashable, Iterable

import torch.distributed as dist
from torch import Tensor

from .._compat import meshes, patch, pytorch, reasons, tap
from .._compat.request import Contents, Describe, Request
from .._core import control
from .._core.group import member
from .._core.kind import Collective
from .._ops import buffers, changes, tapped
from .._ops.running_sum import RunningSum
from .._policy import names, settings
from .._policy.exact import Patterns
from .._policy.targets import BROADCASTS, GRADIENTS, WEIGHTS
from .meter import Line, Meter
from .options import Options
from .roll import Attendance
from .store import JobStore

Route = Collective | Line
"""What mxcomm makes of a call, or how it counts one that it leaves to PyTorch."""

_MOST_ROUTES = 4096
_log = logging.getLogger("mxcomm")


class Router:
    def __init__(self, options: Options) -> None:
        self.options, self.patterns, self.meter = options, Patterns(options.exact), Meter()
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

    def route(self, request: Request, target: str, overlaps: bool = False) -> Route:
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
        by_default, device = target not in self.options.compress, request.first.device
        if by_default and request.first.is_cuda and control.is_one_domain(member(request.group), device):
            return reasons.ONE_DOMAIN
        return ""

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
        call = changes.call_for(member(request.group), what, dst, src, request.peer)
        return call(dst, src, request.async_op, None, False, None, request.key)

    def serve(self, framework: str, request: Request, describe: Describe | None) -> dist.Work | None:
        """Makes a call that a framework's adapter has declared to hold gradients or weights."""
        target = WEIGHTS if request.name == "all_gather" else GRADIENTS
        if describe is None:
            if not self.options.observe and not self.is_small(request):
                made = f"{framework}'s {request.name} is made by {request.caller}"
                self.note(f"{made}, which is used in place of ours")
            return self.meter.stock(request, "", reasons.HOOK)
        lossless = self.options.codec(target) == names.DELTA
        if lossless and not self.options.observe:
            changes.read_as_halves(request)
        if isinstance(what := self.route(request, target), Line):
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
            return self.meter.stock(request, target, reasons.EXACT)
        request.encoded = True
        if contents.accumulates is None or (parameter := contents.accumulates()) is None:
            return call(dst, src, request.async_op, None, False)
        running_sum = self._running_sums.setdefault(contents, RunningSum())
        running_sum.begin(request.group, src.device)
        put_back = running_sum.take_out(None, src, [parameter], what.factor * group.size)
        call(dst, src, False, None, False)
        if put_back is not None:
            put_back()
        return None
