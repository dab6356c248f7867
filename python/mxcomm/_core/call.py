"""Starts a call: checks its tensors, has it planned, and launches its run."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import pytorch
from .._links.link import Check
from .._native import plan as plans
from .._native import tensors
from .._native.layout import Layout
from .._observe import stats
from .._policy import settings
from . import control
from .group import Group
from .kind import Collective, Kind
from .queue import Job
from .run import Residual, Run, Stock

_MOST_KINDS = 1024


class Prepared(NamedTuple):
    """A call that has been checked and planned."""

    run: Run
    job: Job
    overlaps: bool
    talks: bool


watcher: Callable[[Run], AbstractContextManager[object]] | None = None
"""Stands around every run, on the thread and stream that it has."""


def start(
    group: Group,
    what: Collective,
    send: Layout,
    recv: Layout,
    dst: Tensor,
    src: Tensor,
    async_op: bool,
    **options: Any,
) -> dist.Work | None:
    """Fills `dst` from the ranks' `src`. The options are those of `prepare`."""
    return launch(prepare(group, what, send, recv, dst, src, **options), async_op)


def launch(call: Prepared, async_op: bool) -> dist.Work | None:
    run, job, overlaps, talks = call
    kind = run.kind
    if not pytorch.is_profiled():
        return kind.group.launch(kind.link, job, run.dst, run.src, async_op, overlaps, talks)
    with torch.profiler.record_function(f"mxcomm::{kind.what.name}"):
        return kind.group.launch(kind.link, job, run.dst, run.src, async_op, overlaps, talks)


def chain(calls: Sequence[Prepared], finish: Callable[[], object], used: Sequence[Tensor] = ()) -> Prepared:
    """Makes one call of several, and of what `finish` then does with their tensors and those `used`."""

    def job(_: object) -> None:
        for tensor in (*used, *(side for call in calls[1:] for side in (call.run.dst, call.run.src))):
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        for call in calls:
            call.job(None)
        with torch.inference_mode():  # The caller's mode does not reach the group's threads.
            finish()

    return Prepared(calls[0].run, job, overlaps=False, talks=True)


def prepare(
    group: Group,
    what: Collective,
    send: Layout,
    recv: Layout,
    dst: Tensor,
    src: Tensor,
    *,
    step: int | None = None,
    forward: bool = True,
    residual: Residual | None = None,
    stock: Stock | None = None,
    overlaps: bool = False,
    vouched: bool = False,
) -> Prepared:
    """Plans to fill `dst` from the ranks' `src`.

    Args:
        step: counts towards the warm-up in place of calls, where a step of training makes many.
        forward: activation checkpointing may make this call a second time.
        stock: serves if nothing is encoded, since a GPU library's own reduction is then faster.
        overlaps: the call shares no memory or residual with its neighbours, and may run beside them.
        vouched: an earlier call's check holds for this one, where a check has a price.
    """
    # Bad memory is refused before the peers commit themselves.
    src = _checked(src)
    dst = src if what.pattern >= plans.ALL_REDUCE else _checked(dst)
    kind = _kind(group, what, dst, src)
    if not dst.is_contiguous() and any(
        n > 1 and not step for n, step in zip(dst.shape, dst.stride(), strict=True)
    ):
        raise ValueError("mxcomm cannot write to an expanded tensor, whose values share memory")
    if not src.is_contiguous() and kind.exchanges and not kind.verbatim:
        send, src = _in_its_place(send, src)
    if not src.is_cuda:
        tensors.follow_threads()

    number, seed = group.count(what.name, forward and kind.repeatable)
    earlier = number if step is None else step
    knows_domains = kind.knows_domains  # A job may be finding them now.
    plan = kind.plan(send, recv, earlier)
    if not plan.encodes:
        residual = None
    if plan.encodes or kind.link.threaded:
        stock = None
    draws = (number * group.size + group.rank) * (1 if kind.exchanges else 2)
    run = Run(
        kind, plan, dst, src, Check.FIRST if vouched else kind.check, True, draws, seed, residual, stock
    )
    if knows_domains:
        return Prepared(run, functools.partial(_go, run), overlaps, False)
    job = functools.partial(_first, run, (send, recv, earlier), settings.statements, overlaps)
    return Prepared(run, job, False, True)


def _go(run: Run, agreed: Callable[[], None] | None) -> None:
    if watcher is None:
        return run.go(agreed)
    with watcher(run):
        return run.go(agreed)


def _first(run: Run, shapes: tuple[Layout, Layout, int], statement: int, overlaps: bool, _: object) -> None:
    """Plans a call again, for the domains. A job finds them, since an asynchronous call must not wait."""
    control.find_domains(run.kind, statement)
    # A call that overlaps agrees before it sends, and a peer that knew the domains already will do so.
    _go(run._replace(plan=run.kind.plan(*shapes)), (lambda: None) if overlaps else None)


def observe(group: Group, what: Collective, send: Layout, recv: Layout, src: Tensor) -> None:
    """Shows the statistics a call that is left to PyTorch."""
    src = tensors.packed(_checked(src))
    plan = _kind(group, what._replace(codec="none"), src, src).plan(send, recv, 0)
    stats.record(what.name, stats.Unencoded(plan, src.itemsize), src, 0)


def _checked(tensor: Tensor) -> Tensor:
    tensors.check_memory(tensor := pytorch.arrived(tensor))
    if tensor.is_contiguous():
        tensors.address(tensor)
    return tensor


def _kind(group: Group, what: Collective, dst: Tensor, src: Tensor) -> Kind:
    key = what, (src.dtype, dst.dtype), src.device, settings.current(), settings.statements
    if (kind := group.kinds.get(key)) is None:
        encodes = settings.current().enabled and src.dtype in tensors.DTYPES
        policy = control.policy(group, what.codec if encodes else "none", src.device)
        if len(group.kinds) >= _MOST_KINDS:
            group.kinds.clear()
        kind = group.kinds[key] = Kind(group, *key[:-1], policy)
    return kind


def _in_its_place(send: Layout, src: Tensor) -> tuple[Layout, Tensor]:
    """Lets the kernels read some columns of a matrix where they lie."""
    if src.dim() != 2 or src.stride(1) != 1 or src.stride(0) < src.shape[1]:
        return send, src
    (rows, cols), stride = src.shape, src.stride(0)
    return send._replace(stride=stride), _checked(src.detach().as_strided([(rows - 1) * stride + cols], [1]))
