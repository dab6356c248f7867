"""The all-to-all collectives."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from . import _autograd, _channel, _exchange, _layout
from ._autograd import Direction, Pending, Route
from ._layout import Layout


@torch._disable_dynamo
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: str = "mx4:8",
) -> dist.Work | None:
    """Is `torch.distributed.all_to_all_single`, with floating-point values compressed on the way.

    Groups run along the last dimension, which both tensors must share. Integer tensors pass unchanged.
    """
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    channel = _channel.of(group)
    if (output.dtype, output.device) != (input.dtype, input.device):
        raise ValueError(
            f"mxcomm: the input is {input.dtype} on {input.device}, "
            f"but the output is {output.dtype} on {output.device}"
        )
    layout = Layout(
        _layout.split("input", tuple(input.shape), input_split_sizes, channel.size),
        _layout.split("output", tuple(output.shape), output_split_sizes, channel.size),
    )
    if _overlap(input, output):
        input = input.clone()
    return _exchange.start(channel, "all_to_all_single", layout, output, input, codec, async_op=async_op)


def _overlap(input: Tensor, output: Tensor) -> bool:
    """Says whether early chunks could overwrite values that are still to be sent."""
    if input.layout is not torch.strided or output.layout is not torch.strided:
        return False
    if input.untyped_storage() is not output.untyped_storage():
        return False
    gap = output.data_ptr() - input.data_ptr()
    return not input.is_contiguous() or -output.nbytes < gap < input.nbytes


@overload
def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    group: dist.ProcessGroup | None = ...,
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
    group: dist.ProcessGroup | None = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[True],
) -> Pending: ...
@torch._disable_dynamo
def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    codec: str = "mx4:8",
    backward_codec: str | None = None,
    async_op: bool = False,
) -> Tensor | Pending:
    """Is `all_to_all_single` that returns its output and is differentiable, for expert parallelism.

    Args:
        backward_codec: for gradients; by default mx4:16 after mx4:8, and otherwise `codec`.
        async_op: return a `Pending`, so that both directions overlap with the work before its `wait`.
    """
    channel = _channel.of(group)
    shape = tuple(input.shape)
    send = _layout.split("input", shape, input_split_sizes, channel.size)
    if output_split_sizes is not None and len(output_split_sizes):
        shape = (sum(map(operator.index, output_split_sizes)), *shape[1:])
    layout = Layout(send, _layout.split("output", shape, output_split_sizes, channel.size))
    ways = Direction(codec), Direction(_autograd.backward_codec(codec, backward_codec))
    pending = Pending(Route(channel, "all_to_all", layout, *ways, input.dtype, input.dtype, async_op), input)
    return pending if async_op else pending.wait()


@overload
def pooled_all_to_all(
    input: Tensor,
    batch: Sequence[int],
    dims: Sequence[int],
    group: dist.ProcessGroup | None = ...,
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
    group: dist.ProcessGroup | None = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    average_gradients: bool = ...,
    async_op: Literal[True],
) -> Pending: ...
@torch._disable_dynamo
def pooled_all_to_all(
    input: Tensor,
    batch: Sequence[int],
    dims: Sequence[int],
    group: dist.ProcessGroup | None = None,
    *,
    codec: str = "mx4:8",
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
    channel = _channel.of(group)
    size = channel.size
    layout = _layout.pooled(
        _layout.sizes("batch", batch, size), _layout.sizes("dims", dims, size), channel.rank
    )
    back = Direction(_autograd.backward_codec(codec, backward_codec), 1 / size if average_gradients else 1)
    route = Route(
        channel, "pooled_all_to_all", layout, Direction(codec), back, input.dtype, input.dtype, async_op
    )
    pending = Pending(route, input)
    return pending if async_op else pending.wait()
