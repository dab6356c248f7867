"""Makes the calls that adapters have declared to hold gradients or weights, as the router decides."""

import contextlib
import functools
import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from .._compat import patch, pytorch, reasons, works
from .._compat.request import Contents, Describe, Request
from .._core.group import member
from .._core.kind import Collective
from .._ops import buffers, changes, tapped
from .._ops.running_sum import RunningSum
from .._policy import names
from .._policy.targets import GRADIENTS, WEIGHTS
from .meter import Line
from .router import Router

_running_sums: weakref.WeakKeyDictionary[Contents, RunningSum] = weakref.WeakKeyDictionary()


def serve_broadcast(router: Router, target: str, request: Request) -> dist.Work | None:
    """Delta keeps every bit, so it needs no vote and no knowledge of what the tensor is."""
    if isinstance(what := router.route(request, target), Line):
        return router.meter.stock(request, target, what.row.key.reason)  # A line holds for one root.
    if member(request.group).link(request.first.device).alone or not 0 <= request.peer < request.group.size():
        return request.stock()
    return _send_changes(router, request, what, request.first, request.first)


def _send_changes(
    router: Router, request: Request, what: Collective, dst: Tensor, src: Tensor
) -> dist.Work | None:
    if pytorch.is_capturing(src):
        return router.meter.stock(request, what.target, reasons.CAPTURE)
    return changes.make(request, what, dst, src)


def serve(router: Router, framework: str, request: Request, describe: Describe | None) -> dist.Work | None:
    """Makes a call that a framework's adapter has declared to hold gradients or weights."""
    target = WEIGHTS if request.name == "all_gather" else GRADIENTS
    if describe is None:
        if not router.options.observe and not router.is_small(request):
            made = f"{framework}'s {request.name} is made by {request.caller}"
            router.note(f"{made}, which is used in place of ours")
        return router.meter.stock(request, "", reasons.HOOK)
    lossless = router.options.codec(target) == names.DELTA
    if lossless:
        changes.read_as_halves(request)
    if isinstance(what := router.route(request, target), Line):
        if what.row.key.reason == reasons.SMALL and _measures(router, target):
            return _exactly(router, what, request, describe)
        return router.meter.stock_on(what, request)
    dst, src = tapped.joined(request.dst), tapped.joined(request.src)  # On CPUs, FSDP1 gives lists.
    if dst is None or src is None:
        return router.meter.stock(request, target, reasons.UNKNOWN)
    if lossless and not request.key:
        return router.meter.stock(request, "", reasons.KEPT)
    if lossless:
        return _send_changes(router, request, what, dst, src)
    try:
        if isinstance(contents := describe(), str):
            return router.meter.stock(request, "" if contents == reasons.KEPT else target, contents)
        group = member(request.group)
        call = buffers.call_for(group, what, contents, router.patterns, dst, src)
    except patch.MissingError as error:
        router.note_unknown(f"{framework}'s traffic", error)
        return router.meter.stock(request, target, reasons.UNKNOWN)
    if call is None:
        return _exactly(router, router.meter.line(request, target, reasons.EXACT), request, lambda: contents)
    request.encoded = True
    parameter, measure = contents.accumulates and contents.accumulates(), None
    if target == GRADIENTS:
        measure = router.gradient_errors.watch(request, contents, src, True, parameter is not None)
    if parameter is None:
        return _then(call(dst, src, request.async_op, None, False), measure, dst)
    running_sum = _running_sums.setdefault(contents, RunningSum())
    running_sum.begin(request.group, src.device)
    put_back = running_sum.take_out(None, src, [parameter], what.factor * group.size)
    call(dst, src, False, None, False)
    if put_back is not None:
        put_back()
    return _then(None, measure, dst)


def _measures(router: Router, target: str) -> bool:
    """Says whether a target's exact calls count in the error of the whole gradient."""
    return target == GRADIENTS and not router.switched_off(target)


def _exactly(router: Router, line: Line, request: Request, describe: Describe) -> dist.Work | None:
    dst, measure = tapped.joined(request.dst), None
    if _measures(router, line.row.key.target) and dst is not None and not request.coalesced:
        with contextlib.suppress(patch.MissingError):
            if isinstance(contents := describe(), Contents):
                measure = router.gradient_errors.watch(
                    request, contents, dst, False, bool(contents.accumulates)
                )
    work = router.meter.stock_on(line, request)
    return work if dst is None else _then(work, measure, dst)


def _then(work: dist.Work | None, measure: Callable[[Tensor], None] | None, dst: Tensor) -> dist.Work | None:
    """Has a call's result measured once it is there, and before the framework can change it."""
    if measure is None:
        return work
    if work is None:
        return measure(dst)
    return works.Followed(work, [functools.partial(measure, dst)])
