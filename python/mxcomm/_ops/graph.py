"""The custom ops that stand for collectives in a compiled graph.

Each makes the eager call when the graph runs. So its checks, options, statistics and results are the same.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import compiler, effects
from .._compat.groups import AnyGroup
from .._core.group import Group, member
from .._native import memory
from .autograd import Flight, Route


class Arguments(NamedTuple):
    """A collective's arguments, in the types that a graph can hold."""

    name: str
    codec: str
    backward_codec: str | None = None
    first: Any = None
    second: Any = None
    """Two lists with a size for each rank."""
    op: str = "SUM"
    dim: int = 0
    feedback: int = 0
    key: str | None = None


class Differentiable(NamedTuple):
    """The rule for a collective that returns its result. Both parts take the input's shape."""

    route: Callable[[Group, Arguments, tuple[int, ...], torch.dtype, bool], Route]
    result_shape: Callable[[int, int, Arguments, Sequence[int]], Sequence[int]]
    """Also takes the rank and the group's size. It is traced, and must not branch on a size."""


Filling = Callable[[Tensor, Tensor, Arguments, AnyGroup, bool], dist.Work | None]
"""The rule for a collective that fills its caller's tensor: its eager call, on a destination and source."""

rules: dict[str, Differentiable | Filling] = {}

# What each op takes after its two tensors. The result's shape is spelt out because it depends on the group,
# of which the compiler's caches would see only the name.
_ARGUMENTS = (
    "SymInt[] result, SymInt[] source, bool forward, bool grad_enabled, str group, "
    "str name, str codec, str? backward_codec, SymInt[]? first, SymInt[]? second, "
    "str op, int dim, int feedback, str? key"
)

_tickets = itertools.count(1)
_flights: dict[int, Callable[[], Tensor]] = {}


def _begin(
    src: Tensor,
    async_op: bool,
    result: list[int],
    source: list[int],
    forward: bool,
    grad_enabled: bool,
    group: str,
    *rest: Any,
) -> Callable[[], Tensor]:
    """Starts the eager call, and returns its wait."""
    call = Arguments(*rest)
    rule = rules[call.name]
    with compiler.outside_function() if grad_enabled else contextlib.nullcontext():
        if isinstance(rule, Differentiable):
            shape = tuple(source if forward else result)
            route = rule.route(member(group or None), call, shape, src.dtype, async_op)
            route = route if forward else route.reverse()
            if list(route.there.layout.shape) != result:
                raise RuntimeError("mxcomm: the graph is for another group: call torch.compiler.reset()")
            return Flight(route, src).arrive
        work = rule(dst := memory.empty(result, src.dtype, src.device), src, call, group or None, async_op)

    def arrive() -> Tensor:
        if work is not None:
            work.wait()
        return dst

    return arrive


def _collective(src: Tensor, anchor: Tensor | None, *arguments: Any) -> Tensor:
    return _begin(src, False, *arguments)()


def _start(src: Tensor, anchor: Tensor | None, *arguments: Any) -> Tensor:
    """Returns a ticket for `_wait`. It holds a number, since the compiler may move it to other memory."""
    # The compiler takes this op to have ended, and may give its input's memory to another tensor.
    copy = memory.empty(src.shape, src.dtype, src.device).copy_(src)
    _flights[ticket := next(_tickets)] = _begin(copy, True, *arguments)
    return torch.tensor([ticket], dtype=torch.float64, device="cpu")


def _wait(ticket: Tensor, like: Tensor, result: list[int], *_: Any) -> Tensor:
    number = int(ticket)  # Zero is autograd's stand-in for a gradient that never came.
    return _flights.pop(number)() if number else like.new_zeros(result)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, _, result, source, forward, *rest = inputs
    ctx.back = source, result, not forward, *rest
    ctx.like = {"dtype": src.dtype, "device": src.device}


def _define(name: str, tensors: str, run: Any, fake: Any, transpose: Callable[[Any, Tensor], Tensor]) -> None:
    op = torch.library.custom_op(
        f"mxcomm::{name}",
        run,
        mutates_args=(),
        schema=f"({tensors}, {_ARGUMENTS}) -> Tensor",
        # A replay would skip the host's part: the warm-up's count, the options, a wait on gloo.
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    op.register_fake(fake)
    op.register_autograd(
        lambda ctx, grad: (transpose(ctx, grad), None, *(None for _ in ctx.back)), setup_context=_keep
    )
    effects.keep_in_order(op)


_define(
    "collective",
    "Tensor src, Tensor? anchor",
    _collective,
    lambda src, anchor, result, *_: src.new_empty(result),
    lambda ctx, grad: torch.ops.mxcomm.collective(grad, None, *ctx.back),
)
# A ticket's gradient is the ticket of the way back, so that backward overlaps as forward does.
_define(
    "start",
    "Tensor src, Tensor? anchor",
    _start,
    lambda *_: torch.empty(1, dtype=torch.float64, device="cpu"),
    lambda ctx, ticket: torch.ops.mxcomm.wait(ticket, torch.empty(0, **ctx.like), *ctx.back),
)
_define(
    "wait",
    "Tensor ticket, Tensor like",
    _wait,
    lambda ticket, like, result, *_: like.new_empty(result),
    lambda ctx, grad: torch.ops.mxcomm.start(grad, None, *ctx.back),
)
