"""All-reduce, reduce-scatter and all-gather with PyTorch's arguments."""

import functools
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from . import _channel, _native, _reduce_layout, _settings
from ._feedback import ErrorFeedback
from ._reduce_call import Call, Recall
from ._reduce_layout import Segment
from ._reduce_transfer import stock_all_gather, stock_reduce_scatter

Op = dist.ReduceOp | dist.ReduceOp.RedOpType

DEFAULT_CODEC = "mx4:16"


@torch._disable_dynamo
def all_reduce(
    tensor: Tensor,
    op: Op = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: str = DEFAULT_CODEC,
    feedback: ErrorFeedback | None = None,
    key: str | None = None,
) -> dist.Work | None:
    """Is `torch.distributed.all_reduce`, with floating-point values compressed on the way.

    Every rank ends with the same bits, and a value is rounded twice whatever the number of ranks.
    Integer and sparse tensors pass unchanged.

    Args:
        op: SUM or AVG.
        feedback: keeps what rounding leaves out, and adds it to the next call with the same key.
        key: names the tensor in `feedback`, as a parameter's name does.
    """
    if _outside(group):
        return None
    channel = _channel.of(group)
    if passes(tensor, codec):
        return dist.all_reduce(tensor, op, group, async_op)  # type: ignore[no-any-return]
    scale = factor(op, channel.size)
    segments = (Segment(key or "", tensor.numel()),)
    recall = _recall(feedback, key, tensor)
    call = Call(channel, "all_reduce", codec, tensor, -(-tensor.numel() // channel.size), async_op=async_op)
    return call.all_reduce(tensor, segments, scale, recall, lambda dst, _: dist.all_reduce(dst, op, group))


@torch._disable_dynamo
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Op = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: str = DEFAULT_CODEC,
    feedback: ErrorFeedback | None = None,
    key: str | None = None,
) -> dist.Work | None:
    """Is `torch.distributed.reduce_scatter_tensor`, with floating-point values compressed on the way.

    Each rank's part is rounded once, and the parts are added in float32, in rank order. Integer tensors
    pass unchanged. `op`, `feedback` and `key` are as for `all_reduce`.
    """
    if _outside(group):
        return None
    channel = _channel.of(group)
    _check_shard("output", output, "input", input, channel.size)
    stock = functools.partial(stock_reduce_scatter, op=op, group=group)
    if passes(input, codec):
        return stock(output, input, async_op=async_op)  # type: ignore[no-any-return]
    scale = factor(op, channel.size)
    recall = _recall(feedback, key, input)
    shards = _reduce_layout.equal_shards(output.numel(), channel.size)
    call = Call(channel, "reduce_scatter_tensor", codec, input, output.numel(), async_op=async_op)
    return call.reduce_scatter(output, input, shards, scale, recall, stock)


@torch._disable_dynamo
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: str = DEFAULT_CODEC,
) -> dist.Work | None:
    """Is `torch.distributed.all_gather_into_tensor`, with floating-point values compressed on the way.

    A rank's own part is rounded too, so every rank ends with the same bits. Integer tensors pass unchanged.
    """
    if _outside(group):
        return None
    channel = _channel.of(group)
    _check_shard("input", input_tensor, "output", output_tensor, channel.size)
    stock = functools.partial(stock_all_gather, group=group)
    if passes(input_tensor, codec):
        return stock(output_tensor, input_tensor, async_op=async_op)  # type: ignore[no-any-return]
    shards = _reduce_layout.equal_shards(input_tensor.numel(), channel.size)
    call = Call(
        channel, "all_gather_into_tensor", codec, input_tensor, input_tensor.numel(), async_op=async_op
    )
    return call.all_gather(output_tensor, input_tensor, shards, 1.0, stock)


def passes(tensor: Tensor, codec: str) -> bool:
    """Says whether a tensor is of a kind that is left to PyTorch."""
    uncompressed = _channel.spelling(codec) == "none" or not _settings.current().enabled
    if tensor.is_sparse:
        return True
    if (tensor.is_complex() or tensor.dtype is torch.float64) and not uncompressed:
        raise TypeError(f"mxcomm does not compress {tensor.dtype}: cast the tensor, or pass codec='none'")
    return tensor.dtype not in _native.DTYPES


def factor(op: Op, world: int) -> float:
    """Returns what the sum is multiplied by."""
    if op == dist.ReduceOp.SUM:
        return 1.0
    if op == dist.ReduceOp.AVG:
        return 1 / world
    if type(op) is dist.ReduceOp:  # isinstance is true of the plain constants too.
        # FSDP's set_gradient_divide_factor asks for PREMUL_SUM, whose factor PyTorch 2.11 shows only here.
        _, premultiplier = cast(tuple[object, object], op.__getstate__())
        if isinstance(premultiplier, float) and premultiplier:
            return premultiplier
    raise ValueError(f"mxcomm reduces with SUM or AVG, not {getattr(op, 'op', op)}: use torch.distributed")


def _outside(group: object) -> bool:
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def _check_shard(shard_name: str, shard: Tensor, whole_name: str, whole: Tensor, world: int) -> None:
    if (shard.dtype, shard.device) != (whole.dtype, whole.device):
        raise ValueError(
            f"mxcomm: the {shard_name} is {shard.dtype} on {shard.device}, "
            f"but the {whole_name} is {whole.dtype} on {whole.device}"
        )
    if whole.numel() != world * shard.numel():
        raise ValueError(
            f"mxcomm: with {world} ranks and an {shard_name} of {shard.numel()} values, "
            f"the {whole_name} must have {world * shard.numel()}, not {whole.numel()}"
        )


def _recall(feedback: ErrorFeedback | None, key: str | None, src: Tensor) -> Recall | None:
    if feedback is None and key is None:
        return None
    if not isinstance(feedback, ErrorFeedback) or not isinstance(key, str):
        raise TypeError("mxcomm: error feedback needs both feedback=ErrorFeedback() and key='a name'")
    return lambda: feedback._recall((Segment(key, src.numel()),), src.device, feedback._loss_scale())
