"""Decides whether a call enters torch.compile's graph, and puts it there. The tracer reads this code."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import compiler, effects, pytorch
from .._compat.groups import AnyGroup
from .._core.feedback import ErrorFeedback
from .._core.group import member
from .autograd import ANCHOR, Pending, at_once
from .graph import Arguments, rules

OPS = {
    name: getattr(dist.ReduceOp, name)
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}

feedbacks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By the numbers that stand for them in graphs."""
_numbers = itertools.count(1)


def differentiable(src: Tensor, group: AnyGroup, call: Arguments, async_op: bool) -> Tensor | Pending:
    """Makes a collective that returns its result, in a graph or not."""
    if is_dynamo_compiling() and compiler.suits_ordered_ops() and _can_trace(group, call.first, call.second):
        rule: Any = rules[call.name]
        result = rule.result_shape(*_place(compiler.group_name(group)), call, src.shape)
        anchor = ANCHOR if src.is_floating_point() or src.is_complex() else None
        return _trace(src, anchor, result, group, call, async_op)
    return _eagerly(src, group, call, async_op)


@pytorch.not_compiled
def _eagerly(src: Tensor, group: AnyGroup, call: Arguments, async_op: bool) -> Tensor | Pending:
    rule: Any = rules[call.name]
    route = rule.route(member(group), call, tuple(src.shape), src.dtype, async_op)
    return Pending(route, src) if async_op else at_once(route, src)


def can_fill(dst: Tensor, src: Tensor, group: AnyGroup, *lists: object, op: object = None) -> bool:
    """Prefers a graph break where one is allowed: it saves a copy, and gives a whole `Work`."""
    if not compiler.needs_one_graph():
        return False
    if dst.dtype != src.dtype or dst.device != src.device:
        return _refuse("an input and an output of one type, on one device")
    if op is not None and not op_name(op):
        return _refuse(f"one of the ops {', '.join(OPS)}")
    return compiler.group_name(group) == compiler.NOT_A_MEMBER or _can_trace(group, *lists)


def fill(dst: Tensor, src: Tensor, group: AnyGroup, call: Arguments, async_op: bool) -> dist.Work | None:
    """The op returns a tensor of its own, since one that changes its argument cannot be kept in order."""
    if compiler.group_name(group) == compiler.NOT_A_MEMBER:
        return None
    result = _trace(src.detach(), None, dst.shape, group, call, async_op)
    if isinstance(result, Pending):
        return _TracedWork(result, dst)  # type: ignore[return-value]
    _store(dst, result)
    return None


def _store(dst: Tensor, values: Tensor) -> None:
    with torch.no_grad():  # Autograd does not see the eager call's write either.
        dst.copy_(values)


def _trace(
    src: Tensor,
    anchor: Tensor | None,
    result: Sequence[int],
    group: AnyGroup,
    call: Arguments,
    async_op: bool,
) -> Tensor | Pending:
    effects.prepare()
    # Lists, because a torch.Size cannot pass between the parts into which DDP cuts a graph.
    arguments = ([*result], [*src.shape], True, torch.is_grad_enabled(), compiler.group_name(group), *call)
    if async_op:
        return _TracedPending(torch.ops.mxcomm.start(src, anchor, *arguments), src, arguments)
    return torch.ops.mxcomm.collective(src, anchor, *arguments)  # type: ignore[no-any-return]


class _TracedPending(Pending):
    def __init__(self, ticket: Tensor, src: Tensor, arguments: tuple[Any, ...]) -> None:
        self._token, self._like, self._arguments, self._result = ticket, src.new_empty(0), arguments, None

    def wait(self) -> Tensor:
        if self._result is None:
            self._result = torch.ops.mxcomm.wait(self._token, self._like, *self._arguments)
        return self._result


class _TracedWork:
    def __init__(self, pending: Pending, dst: Tensor) -> None:
        self._pending, self._dst, self._stored = pending, dst, False

    def wait(self) -> bool:
        if not self._stored:
            _store(self._dst, self._pending.wait())
            self._stored = True
        return True


def _can_trace(group: AnyGroup, *lists: object) -> bool:
    if not _place(compiler.group_name(group)):
        return _refuse("a group of this rank's that torch.distributed knows by name")
    for sizes in lists:
        if sizes is None:
            continue
        if not isinstance(sizes, (list, tuple)) or not all(isinstance(n, (int, torch.SymInt)) for n in sizes):
            return _refuse("sizes as a list of integers, as from tolist()")
        compiler.vary_together("sizes")
    return True


def _refuse(need: str) -> bool:
    compiler.explain_break(f"mxcomm: to be traced, a collective needs {need}")
    return False


@compiler.while_tracing
def _place(name: str | None) -> tuple[int, ...]:
    """Returns this rank and the size of a group, or nothing, and leaves any error to the eager call."""
    if name is None or name == compiler.NOT_A_MEMBER:
        return ()
    try:
        group = member(name or None)
    except (ValueError, RuntimeError):
        return ()
    return group.rank, group.size


def op_name(op: object) -> str:
    """Returns "" for an op that is not in `OPS`, as a PREMUL_SUM."""
    if is_dynamo_compiling():  # The tracer cannot compare ops.
        return _traced_op_name(id(op))
    for name, known in OPS.items():
        if op == known:
            return name
    return ""


def feedback_number(feedback: ErrorFeedback | None) -> int:
    return 0 if feedback is None else _number_feedback(id(feedback))


# These two read their caller's variable. Its id() makes the graph valid for that object alone.


@compiler.while_tracing
def _traced_op_name(_: int) -> str:
    return op_name(compiler.traced_local("op"))


@compiler.while_tracing
def _number_feedback(_: int) -> int:
    feedbacks[number := next(_numbers)] = compiler.traced_local("feedback")
    return number
