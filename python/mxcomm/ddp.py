"""Compresses the gradients of `DistributedDataParallel`.

model = DistributedDataParallel(model)
mxcomm.ddp.register(model)
"""

# DDP checks the hook's annotations at run time, so they must not become strings.

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import _channel, _reduce
from ._feedback import ErrorFeedback
from ._reduce_call import Call, Pact, Recall
from ._reduce_layout import Segment

__all__ = ["State", "hook", "register"]


class State:
    """The state of `hook`, for `register_comm_hook`.

    Args:
        model: gives `feedback` its parameters' names and, if it is wrapped in DDP, the process group.
        process_group: DDP's, if that is not the default group and `model` does not tell.
        feedback: error feedback. Save its `state_dict` beside the optimizer's.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        codec: str = _reduce.DEFAULT_CODEC,
        feedback: ErrorFeedback | None = None,
    ) -> None:
        self._codec = _channel.spelling(codec)
        if (ddp := _wrapper(model)) is not None:
            if process_group not in (None, ddp.process_group):
                raise ValueError("mxcomm: process_group is not the group of this DistributedDataParallel")
            model, process_group = ddp.module, ddp.process_group
        # DDP copies and pickles its hook's state, and a process group cannot be pickled.
        self._group = None if process_group is dist.group.WORLD else process_group
        self._feedback = feedback
        self._names: dict[Tensor, str] = {}
        if feedback is not None:
            if not isinstance(feedback, ErrorFeedback):
                raise TypeError(f"mxcomm: feedback is an mxcomm.ErrorFeedback(), not {feedback!r}")
            if model is None:
                raise ValueError("mxcomm: error feedback is kept by parameter, so State needs the model")
            self._names = feedback._adopt(model)
        self._steps = -1
        self._next_bucket: int | None = None
        self._loss_scale = 1.0
        self._pact: Pact | None = None

    def _begin(self, bucket: dist.GradBucket) -> None:
        """Notices the first bucket of each backward pass. DDP may skip buckets, but keeps their order."""
        if self._next_bucket is None or bucket.index() < self._next_bucket:
            self._steps += 1
            # A check would queue behind the last bucket's data and stall the link. After the first step
            # DDP gives all ranks rank 0's buckets, so one check a step is enough.
            self._pact = Pact() if self._steps else None
            if self._feedback is not None:  # Once a step, since reading it waits for the GPU.
                self._loss_scale = self._feedback._loss_scale()
        self._next_bucket = None if bucket.is_last() else bucket.index() + 1

    def _segments(self, bucket: dist.GradBucket) -> tuple[Segment, ...]:
        segments = []
        for parameter in bucket.parameters():
            if self._feedback is not None and parameter not in self._names:
                raise ValueError("mxcomm: this hook's State was made for another model")
            values = parameter.numel() * (2 if parameter.is_complex() else 1)  # DDP views them as real.
            segments.append(Segment(self._names.get(parameter, ""), values))
        return tuple(segments)

    def _recall(self, segments: tuple[Segment, ...], device: torch.device) -> Recall | None:
        feedback = self._feedback
        return None if feedback is None else lambda: feedback._recall(segments, device, self._loss_scale)


@torch._disable_dynamo
def hook(state: State, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket over the ranks while backward goes on. Sparse buckets pass uncompressed."""
    channel, gradients = _channel.of(state._group), bucket.buffer()
    state._begin(bucket)

    def stock(dst: Tensor, src: Tensor, async_op: bool = False) -> Any:
        return dist.all_reduce(dst.div_(channel.size), group=state._group, async_op=async_op)

    if _reduce.passes(gradients, state._codec):
        work = stock(gradients, gradients, async_op=True)
    else:
        segments = state._segments(bucket)
        recall = state._recall(segments, gradients.device)
        shard = -(-gradients.numel() // channel.size)
        call = Call(
            channel,
            "ddp",
            state._codec,
            gradients,
            shard,
            async_op=True,
            steps=state._steps,
            pact=state._pact,
        )
        work = call.all_reduce(gradients, segments, 1 / channel.size, recall, stock, bucket=True)
    assert work is not None
    # An error reaches DDP's C++ only if a callback raises it.
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]


def register(
    model: nn.Module, *, codec: str = _reduce.DEFAULT_CODEC, feedback: ErrorFeedback | None = None
) -> None:
    """Makes a `DistributedDataParallel` model compress its gradients. Call it before the first backward.

    Args:
        feedback: error feedback. Save its `state_dict` beside the optimizer's.
    """
    ddp = _wrapper(model)
    if ddp is None:
        raise TypeError(f"mxcomm: wrap the {type(model).__name__} in DistributedDataParallel first")
    ddp.register_comm_hook(State(ddp, codec=codec, feedback=feedback), hook)


def _wrapper(model: nn.Module | None) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return model if isinstance(model, DistributedDataParallel) else None
