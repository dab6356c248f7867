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

from ._compat import groups, pytorch
from ._compat.groups import AnyGroup
from ._core.feedback import ErrorFeedback, Segment, check_feedback
from ._core.group import member
from ._native.plan import BUCKET
from ._ops import buckets, buffers, passing
from ._ops.buckets import Buckets
from ._policy import names, settings
from ._policy.exact import Patterns

__all__ = ["State", "hook", "register"]

_NO_PATTERNS = Patterns(())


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
        self._loss_scale = 1.0
        self._buckets = Buckets()

    def __getstate__(self) -> dict[str, Any]:
        # DDP copies and pickles its hook's state, and a process group cannot be pickled.
        group = self._group
        saved = (
            (group.group_name, groups.global_ranks(group)) if isinstance(group, dist.ProcessGroup) else group
        )
        return {key: value for key, value in vars(self).items() if key != "_buckets"} | {"_group": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        outdated = "_pact", "_next_bucket", "_reduced"  # Earlier releases pickled these too.
        vars(self).update({key: value for key, value in state.items() if key not in outdated})
        self._buckets = Buckets()

    def _process_group(self) -> dist.ProcessGroup | None:
        if isinstance(self._group, tuple):
            self._group = groups.find(*self._group)
        return self._group

    def _names_of(self, parameter: Tensor) -> tuple[str, ...]:
        if self._feedback is not None and parameter not in self._names:
            raise ValueError("mxcomm: this hook's State was made for another model")
        return (self._names.get(parameter, ""),)

    def _average(
        self, gradients: Tensor, parameters: list[Tensor], first: bool, overlaps: bool
    ) -> torch.futures.Future[Tensor]:
        group, feedback = member(self._process_group()), self._feedback
        if first:
            self._steps += 1
            if feedback is not None:  # Once a step, since reading it waits for the GPU.
                self._loss_scale = feedback._loss_scale()
        more = {"feedback": feedback is not None, "overlaps": overlaps}
        what, call = buffers.declared("ddp", BUCKET, self._codec, 1 / group.size, **more), None
        if passing.is_encodable(gradients, self._codec):
            contents = self._buckets.contents(parameters, self._names_of)
            if settings.current().enabled:
                call = self._buckets.call_for(group, what, contents, _NO_PATTERNS, gradients)
            else:
                buffers.observe(group, what, contents, _NO_PATTERNS, gradients)
        if call is None:
            return buckets.future_of(
                buckets.all_reduce(gradients.div_(group.size), group.process_group), gradients
            )
        residual = None
        if feedback is not None:
            segments = tuple(Segment(part.names[0], part.values) for part in contents.shares[0])
            residual = feedback._lend(segments, gradients.device, self._loss_scale)
        return self._buckets.reduce(call, gradients, parameters, self._steps, residual)


_SavedGroup = tuple[str, list[int] | None]


@pytorch.not_compiled
def hook(state: State, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket over the ranks while backward goes on. Sparse buckets pass uncompressed."""
    given: Any = bucket
    if not isinstance(given, tuple):
        return state._average(bucket.buffer(), bucket.parameters(), state._buckets.starts_pass(bucket), True)
    gradients, parameter = given  # The Python reducer gives one gradient, and never waits for it.
    future = state._average(gradients, [parameter], state._buckets.starts_pass(parameter), False)
    future.wait()
    return future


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
