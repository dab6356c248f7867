"""The all-to-all collectives."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import pytorch, tap
from .._compat.groups import AnyGroup
from .._core import prepare
from .._core.group import Group, find
from .._core.kind import Collective
from .._native import layout
from .._native.layout import Layout
from .._native.plan import EXCHANGE, POOLED
from .._policy import names, settings
from . import compiled, passing
from .autograd import Pending, Route, Way
from .graph import Arguments, Differentiable, rules


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    codec: str = names.FORWARD,
) -> dist.Work | None:
    """Is `torch.distributed.all_to_all_single`, with floating-point values compressed on the way.

    Groups run along the input's last dimension. Other types of tensor pass unchanged.
    """
    splits = output_split_sizes, input_split_sizes
    if is_dynamo_compiling() and compiled.can_fill(output, input, group, *splits):
        return compiled.fill(
            output, input, group, Arguments("all_to_all_single", codec, None, *splits), async_op
        )
    return _all_to_all_single(output, input, *splits, group, async_op, codec)


@pytorch.not_compiled
def _all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: AnyGroup,
    async_op: bool,
    codec: str,
) -> dist.Work | None:
    if (ranks := find(group)) is None:
        return None
    signature = None
    if output_split_sizes is None and input_split_sizes is None:  # Other splits seldom come again.
        tensors = input.shape, output.shape, input.dtype, output.dtype, input.device, output.device
        signature = EXCHANGE, codec, tensors, settings.version
        if input.is_contiguous() and output.is_contiguous() and (call := ranks.calls.get(signature)):
            return call(output, input, async_op)  # type: ignore[no-any-return]
    what, splits = Collective("all_to_all_single", EXCHANGE, codec), (output_split_sizes, input_split_sizes)
    if not settings.current().enabled:
        with passing.unobservable:
            prepare.observe(ranks, what, *_layouts(ranks, output, input, *splits), input)
        return tap.unseen(dist.all_to_all_single, output, input, *splits, ranks.process_group, async_op)  # type: ignore[no-any-return]
    encodable = passing.is_encodable(input, codec)
    send, recv = _layouts(ranks, output, input, *splits)
    if signature is not None and encodable and input.is_contiguous():
        ranks.remember(signature, call := prepare.prepare(ranks, what, send, recv, output, input))
        return call(output, input, async_op)
    return prepare.start(ranks, what, send, recv, output, input, async_op)


def _layouts(
    group: Group, output: Tensor, input: Tensor, receives: Sequence[int] | None, sends: Sequence[int] | None
) -> tuple[Layout, Layout]:
    if output.dtype is not input.dtype or output.device != input.device:
        raise ValueError(
            f"mxcomm: the input is {input.dtype} on {input.device}, "
            f"but the output is {output.dtype} on {output.device}"
        )
    if not output.is_contiguous():
        raise ValueError("mxcomm needs a contiguous output here")
    send = layout.split("input", input.shape, sends, group.size)
    recv = layout.split("output", output.shape, receives, group.size)
    if send.width != recv.width:
        recv = layout.in_rows_of(send, recv, group.rank)
    return send, recv


@overload
def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[False] = ...,
) -> Tensor: ...
@overload
def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[True],
) -> Pending: ...
def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: AnyGroup = None,
    *,
    codec: str = names.FORWARD,
    backward_codec: str | None = None,
    async_op: bool = False,
) -> Tensor | Pending:
    """Is `all_to_all_single` that returns its output and is differentiable, for expert parallelism.

    Args:
        backward_codec: for gradients; by default mx4:16 after mx4:8, and otherwise `codec`.
        async_op: return a `Pending`, so that both directions overlap with the work before its `wait`.
    """
    arguments = Arguments("all_to_all", codec, backward_codec, output_split_sizes, input_split_sizes)
    return compiled.differentiable(input, group, arguments, async_op)


def _route(
    group: Group, given: Arguments, shape: tuple[int, ...], dtype: torch.dtype, async_op: bool
) -> Route:
    receives, sends = given.first, given.second
    send = layout.split("input", shape, sends, group.size)
    if receives is not None and len(receives):
        shape = (layout.per_rank("output_split_sizes", receives, group.size)[1], *shape[1:])
    recv = layout.split("output", shape, receives, group.size)
    there = Collective("all_to_all.forward", EXCHANGE, given.codec)
    back = Collective("all_to_all.backward", EXCHANGE, names.backward_of(given.codec, given.backward_codec))
    return Route(group, Way(there, recv, dtype), Way(back, send, dtype), async_op)


def _result_shape(rank: int, size: int, given: Arguments, shape: Sequence[int]) -> Sequence[int]:
    return (sum(given.first), *shape[1:]) if given.first else shape


@overload
def pooled_all_to_all(
    input: Tensor,
    batch: Sequence[int],
    dims: Sequence[int],
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    average_gradients: bool = ...,
    async_op: Literal[False] = ...,
) -> Tensor: ...
@overload
def pooled_all_to_all(
    input: Tensor,
    batch: Sequence[int],
    dims: Sequence[int],
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    average_gradients: bool = ...,
    async_op: Literal[True],
) -> Pending: ...
def pooled_all_to_all(
    input: Tensor,
    batch: Sequence[int],
    dims: Sequence[int],
    group: AnyGroup = None,
    *,
    codec: str = names.FORWARD,
    backward_codec: str | None = None,
    average_gradients: bool = False,
    async_op: bool = False,
) -> Tensor | Pending:
    """Turns rank r's `[sum(batch), dims[r]]` into `[batch[r], sum(dims)]`, differentiably.

    Args:
        batch: each rank's rows of the result.
        dims: each rank's columns of the input.
        backward_codec: for gradients; by default mx4:16 after mx4:8, and otherwise `codec`.
        average_gradients: divide gradients by the number of ranks, as TorchRec does.
        async_op: return a `Pending`, so that both directions overlap with the work before its `wait`.
    """
    op = "AVG" if average_gradients else "SUM"
    arguments = Arguments("pooled_all_to_all", codec, backward_codec, batch, dims, op)
    return compiled.differentiable(input, group, arguments, async_op)


def _pooled_route(
    group: Group, given: Arguments, _: tuple[int, ...], dtype: torch.dtype, async_op: bool
) -> Route:
    send, recv = layout.pooled(given.first, given.second, group.rank, group.size)
    factor = 1 / group.size if given.op == "AVG" else 1.0
    there = Collective("pooled_all_to_all.forward", POOLED, given.codec)
    codec = names.backward_of(given.codec, given.backward_codec)
    back = Collective("pooled_all_to_all.backward", POOLED, codec, factor)
    return Route(group, Way(there, recv, dtype), Way(back, send, dtype), async_op)


def _pooled_shape(rank: int, size: int, given: Arguments, _: Sequence[int]) -> Sequence[int]:
    # A list that is too short gets its error when the graph runs.
    return sum(given.first[rank : rank + 1]), sum(given.second)


rules.update(
    all_to_all_single=lambda dst, src, given, group, async_op: _all_to_all_single(
        dst, src, given.first, given.second, group, async_op, given.codec
    ),
    all_to_all=Differentiable(_route, _result_shape),
    pooled_all_to_all=Differentiable(_pooled_route, _pooled_shape),
)
