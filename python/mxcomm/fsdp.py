"""Compresses the gradients of FSDP2's `fully_shard`.

fully_shard(model)
mxcomm.fsdp.register(model)
"""

import functools
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._compat import fsdp, groups
from ._core import call
from ._core.feedback import ErrorFeedback, Segment, check_feedback
from ._core.group import member
from ._native import memory
from ._native.layout import ROWS, Layout
from ._native.plan import REDUCE_SCATTER
from ._ops import reduce
from ._policy import names

__all__ = ["register"]


def register(model: nn.Module, *, codec: str = names.BACKWARD, feedback: ErrorFeedback | None = None) -> None:
    """Makes every `fully_shard` unit in a model compress its gradients' reduce-scatter.

    Call it after the last `fully_shard`. Parameters are gathered uncompressed, as before.

    Args:
        feedback: error feedback. It holds a float32 for each unsharded gradient value on every rank.
    """
    codec, feedback = names.spelling(codec), check_feedback(feedback)
    parameter_groups = fsdp.parameter_groups(model)
    keys = {} if feedback is None else feedback._adopt(model)
    for group in parameter_groups:
        parameters = {} if feedback is None else fsdp.sharded_parameters(group)
        if not all(parameter in keys for parameter in parameters.values()):
            raise RuntimeError("mxcomm: register error feedback while the parameters are sharded")
        by_record = {record: keys[parameter] for record, parameter in parameters.items()}
        fsdp.set_reduce_scatter(group, _ReduceScatter(codec, feedback, by_record))
        shards, replicas = (1 if ranks is None else ranks.size() for ranks in fsdp.process_groups(group))
        if shards == 1 < replicas:
            warnings.warn(
                "mxcomm compresses nothing here: the mesh has only replicas, whose all-reduce stays as it is",
                stacklevel=2,
            )


class _ReduceScatter:
    """One buffer's reduce-scatter, in the form that `set_custom_reduce_scatter` takes."""

    def __init__(self, codec: str, feedback: ErrorFeedback | None, keys: dict[object, str]) -> None:
        self._codec, self._feedback, self._keys = codec, feedback, keys
        self._steps = 0
        self.shards: list[fsdp.Shard] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return memory.empty(size, dtype, device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: reduce.Op,
        async_op: bool = False,
    ) -> dist.Work | None:
        ranks, dst, src, feedback = member(group), output_tensor, input_tensor, self._feedback
        widths = [shard.values for shard in self.shards]
        if sum(widths) != dst.numel():
            raise RuntimeError(
                f"mxcomm does not know how the FSDP of PyTorch {torch.__version__} fills its buffers"
            )
        # Each parameter starts a new group, or a large gradient would wipe out a small neighbour.
        shards = Layout((), ROWS, [1] * ranks.size, 1, dst.numel(), widths)
        scale = reduce.factor(op, ranks.size)
        what = reduce.collective("fsdp", REDUCE_SCATTER, self._codec, src, scale, feedback is not None)
        stock = functools.partial(groups.reduce_scatter, op=op, group=group)
        step, self._steps = self._steps, self._steps + 1
        if what is None or reduce.left_to_pytorch(ranks, what, shards, src):
            return stock(dst, src, async_op=async_op)  # type: ignore[no-any-return]
        residual = None
        if feedback is not None:
            segments = tuple(Segment(self._keys[record], values) for record, values in self.shards)
            residual = feedback._lend(segments, src.device, feedback._loss_scale(), rows=ranks.size)
        return call.start(
            ranks,
            what,
            shards,
            shards,
            dst,
            src,
            async_op,
            step=step,
            forward=False,
            residual=residual,
            stock=stock,
        )
