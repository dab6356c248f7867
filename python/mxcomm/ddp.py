"""Compresses the gradients of `DistributedDataParallel`.

model = DistributedDataParallel(model)
mxcomm.ddp.register(model)
"""

# DDP checks the hook's annotations at run time, so they must not become strings.

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._compat import groups, pytorch
from ._compat.groups import AnyGroup
from ._core import call
from ._core.feedback import ErrorFeedback, Segment, check_feedback
from ._core.group import member
from ._native.layout import SEGMENTS, Layout
from ._native.plan import BUCKET
from ._ops import reduce
from ._policy import names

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
        process_group: AnyGroup = None,
        codec: str = names.BACKWARD,
        feedback: ErrorFeedback | None = None,
    ) -> None:
        self._codec = names.spelling(codec)
        group = None if process_group is None else member(process_group).process_group
        if (ddp := _wrapper(model)) is not None:
            if group not in (None, ddp.process_group):
                raise ValueError("mxcomm: process_group is not the group of this DistributedDataParallel")
            model, group = ddp.module, ddp.process_group
        self._group: dist.ProcessGroup | _SavedGroup | None = None if group is dist.group.WORLD else group
        self._feedback = check_feedback(feedback)
        self._names: dict[Tensor, str] = {}
        if feedback is not None:
            if model is None:
                raise ValueError("mxcomm: error feedback is kept by parameter, so State needs the model")
            self._names = feedback._adopt(model)
        self._steps = -1
        self._next_bucket: int | None = None
        self._loss_scale = 1.0
        self._reduced: set[Tensor] = set()

    def __getstate__(self) -> dict[str, Any]:
        # DDP copies and pickles its hook's state, and a process group cannot be pickled.
        group = self._group
        saved = (
            (group.group_name, groups.global_ranks(group)) if isinstance(group, dist.ProcessGroup) else group
        )
        return vars(self) | {"_group": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {"_reduced": set()} | {key: value for key, value in state.items() if key != "_pact"}
        )

    def _process_group(self) -> dist.ProcessGroup | None:
        if isinstance(self._group, tuple):
            self._group = groups.find(*self._group)
        return self._group

    def _note_bucket(self, bucket: dist.GradBucket) -> bool:
        """Says whether a bucket starts a backward pass. DDP may skip buckets, but keeps their order."""
        first = self._next_bucket is None or bucket.index() < self._next_bucket
        self._next_bucket = None if bucket.is_last() else bucket.index() + 1
        return first

    def _note_parameter(self, parameter: Tensor) -> bool:
        """Is `_note_bucket` for the Python reducer, where a pass starts when a parameter comes again."""
        if first := not self._reduced or parameter in self._reduced:
            self._reduced.clear()
        self._reduced.add(parameter)
        return first

    def _segment(self, parameter: Tensor) -> Segment:
        if self._feedback is not None and parameter not in self._names:
            raise ValueError("mxcomm: this hook's State was made for another model")
        values = parameter.numel() * (2 if parameter.is_complex() else 1)  # DDP views them as real.
        return Segment(self._names.get(parameter, ""), values)

    def _average(self, gradients: Tensor, parameters: list[Tensor], first: bool, bucket: bool) -> dist.Work:
        group, feedback = member(self._process_group()), self._feedback
        if first:
            self._steps += 1
            if feedback is not None:  # Once a step, since reading it waits for the GPU.
                self._loss_scale = feedback._loss_scale()

        def stock(dst: Tensor, src: Tensor, async_op: bool = False) -> Any:
            return dist.all_reduce(dst.div_(group.size), group=group.process_group, async_op=async_op)

        what = reduce.collective("ddp", BUCKET, self._codec, gradients, 1 / group.size, feedback is not None)
        segments = () if what is None else tuple(map(self._segment, parameters))
        hashes = [zlib.crc32(segment.name.encode()) for segment in segments]
        whole = Layout((), SEGMENTS, [segment.values for segment in segments], more=hashes)
        if what is None or reduce.left_to_pytorch(group, what, whole, gradients):
            return stock(gradients, gradients, async_op=True)  # type: ignore[no-any-return]
        residual = None if feedback is None else feedback._lend(segments, gradients.device, self._loss_scale)
        # After the first step DDP gives all ranks rank 0's buckets, so one check a step is enough.
        vouched = bucket and self._steps > 0 and not first
        options: dict[str, Any] = {
            "residual": residual,
            "stock": stock,
            "overlaps": bucket,
            "vouched": vouched,
        }
        work = call.start(
            group, what, whole, whole, gradients, gradients, True, step=self._steps, forward=False, **options
        )
        assert work is not None
        return work


_SavedGroup = tuple[str, list[int] | None]


@pytorch.not_compiled
def hook(state: State, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket over the ranks while backward goes on. Sparse buckets pass uncompressed."""
    given: Any = bucket
    if isinstance(given, tuple):  # The Python reducer gives one gradient, and never waits for it.
        gradients, parameter = given
        (
            work := state._average(gradients, [parameter], state._note_parameter(parameter), bucket=False)
        ).wait()
    else:
        gradients = bucket.buffer()
        work = state._average(gradients, bucket.parameters(), state._note_bucket(bucket), bucket=True)
    # An error reaches DDP's C++ only if a callback raises it.
    return work.get_future().then(lambda done: (done.value() or [gradients])[0])


def register(model: nn.Module, *, codec: str = names.BACKWARD, feedback: ErrorFeedback | None = None) -> None:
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
