"""Compresses the gradients of FSDP2's `fully_shard`.

fully_shard(model)
mxcomm.fsdp.register(model)
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _channel, _memory, _reduce, _reduce_layout
from ._feedback import ErrorFeedback
from ._reduce_call import Call, Recall
from ._reduce_layout import Segment
from ._reduce_transfer import stock_reduce_scatter

__all__ = ["register"]


def register(
    model: nn.Module, *, codec: str = _reduce.DEFAULT_CODEC, feedback: ErrorFeedback | None = None
) -> None:
    """Makes every `fully_shard` unit in a model compress its gradients' reduce-scatter.

    Call it after the last `fully_shard`. Parameters are gathered uncompressed, as before.

    Args:
        feedback: error feedback. It holds a float32 for each unsharded gradient value on every rank.
    """
    from torch.distributed.fsdp import FSDPModule  # Slow to import, and already loaded by its users.

    codec = _channel.spelling(codec)
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not units:
        raise TypeError(f"mxcomm: apply FSDP2's fully_shard to the {type(model).__name__} first")
    if feedback is not None and not isinstance(feedback, ErrorFeedback):
        raise TypeError(f"mxcomm: feedback is an mxcomm.ErrorFeedback(), not {feedback!r}")
    names = {} if feedback is None else feedback._adopt(model)
    for unit in units:
        parameters = [] if feedback is None else _named_parameters(unit, names)
        comm: Any = _ReduceScatter(codec, feedback, parameters)
        unit.set_custom_reduce_scatter(comm)


def _named_parameters(unit: Any, names: dict[Tensor, str]) -> list[tuple[str, Any]]:
    """Returns FSDP's records of a unit's parameters, in the order of its buffer."""
    group = unit._get_fsdp_state()._fsdp_param_group
    records = [] if group is None else group.fsdp_params
    if not all(record.sharded_param in names for record in records):
        raise RuntimeError("mxcomm: register error feedback while the parameters are sharded")
    return [(names[record.sharded_param], record) for record in records]


class _ReduceScatter:
    """One unit's reduce-scatter, in the form that `set_custom_reduce_scatter` takes."""

    def __init__(self, codec: str, feedback: ErrorFeedback | None, parameters: list[tuple[str, Any]]) -> None:
        self._codec, self._feedback, self._parameters = codec, feedback, parameters
        self._steps = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _memory.empty(size, dtype, device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: _reduce.Op,
        async_op: bool = False,
    ) -> dist.Work | None:
        stock = functools.partial(stock_reduce_scatter, op=op, group=group)
        if _reduce.passes(input_tensor, self._codec):
            return stock(output_tensor, input_tensor, async_op=async_op)  # type: ignore[no-any-return]
        channel, values = _channel.of(group), output_tensor.numel()
        factor = _reduce.factor(op, channel.size)
        call = Call(channel, "fsdp", self._codec, input_tensor, values, async_op=async_op, steps=self._steps)
        self._steps += 1
        shards = _reduce_layout.equal_shards(values, channel.size)
        recall = self._recall(values, channel.size, input_tensor.device)
        return call.reduce_scatter(output_tensor, input_tensor, shards, factor, recall, stock)

    def _recall(self, values: int, world: int, device: torch.device) -> Recall | None:
        feedback = self._feedback
        segments = tuple(
            Segment(name, record.padded_sharded_param_size.numel())
            for name, record in self._parameters
            if record.sharded_param.requires_grad
        )
        # FSDP leaves out parameters without a gradient and does not say which. Residuals then wait.
        if feedback is None or sum(segment.values for segment in segments) != values:
            return None
        return lambda: feedback._recall(segments, device, feedback._loss_scale(), rows=world)
