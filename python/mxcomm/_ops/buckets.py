"""Reduces the buckets of one DDP model: the one path of the hook and of an unchanged job."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import tap
from .._compat.request import Contents, Part
from .._core.call import PreparedCall, Residual
from .._core.group import Group
from .._core.kind import Collective
from .._policy.exact import Patterns
from . import buffers
from .running_sum import RunningSum

Future = torch.futures.Future[Tensor]
Names = Callable[[Tensor], tuple[str, ...]]


class Buckets:
    def __init__(self) -> None:
        self._contents: dict[tuple[int, ...], Contents] = {}
        self._next_index: int | None = None
        self._reduced: set[int] = set()
        self._running_sum, self._has_begun = RunningSum(), False

    def starts_pass(self, bucket: dist.GradBucket | Tensor) -> bool:
        """Says whether a bucket is a pass's first. The Python reducer has parameters for buckets."""
        if isinstance(bucket, Tensor):  # A pass starts when a parameter comes again.
            if first := not self._reduced or id(bucket) in self._reduced:
                self._reduced.clear()
            self._reduced.add(id(bucket))
        else:  # DDP may skip buckets, but keeps their order.
            first = self._next_index is None or bucket.index() < self._next_index
            self._next_index = None if bucket.is_last() else bucket.index() + 1
        self._has_begun &= not first
        return first

    def contents(self, parameters: Sequence[Tensor], names: Names) -> Contents:
        if (contents := self._contents.get(key := tuple(map(id, parameters)))) is None:
            # DDP views complex parameters as real.
            parts = [Part(p.numel() * (1 + p.is_complex()), names(p)) for p in parameters]
            contents = self._contents[key] = Contents([parts])
        return contents

    def call_for(
        self, group: Group, what: Collective, contents: Contents, patterns: Patterns, gradients: Tensor
    ) -> PreparedCall | None:
        def stock(dst: Tensor, _: Tensor) -> None:
            all_reduce(dst.div_(1 / what.factor), group.process_group).wait()

        return buffers.call_for(group, what, contents, patterns, gradients, gradients, stock)

    def reduce(
        self,
        call: PreparedCall,
        gradients: Tensor,
        parameters: Sequence[Tensor],
        step: int,
        residual: Residual | None = None,
    ) -> Future:
        group, key = call.kind.group, tuple(map(id, parameters))
        if not self._has_begun:
            self._has_begun = True
            self._running_sum.begin(group.process_group, gradients.device)
        # Under `join` the bucket has been divided already, and the call is a sum.
        put_back = self._running_sum.take_out(key, gradients, parameters, call.kind.what.factor * group.size)
        work = call(gradients, gradients, True, step, False, residual)
        assert work is not None
        return future_of(work, gradients, put_back)


def all_reduce(gradients: Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Starts PyTorch's own sum."""
    return tap.unseen(dist.all_reduce, gradients, group=group, async_op=True)  # type: ignore[no-any-return]


def future_of(work: dist.Work, gradients: Tensor, then: Callable[[], object] | None = None) -> Future:
    def result(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        values = done.value()  # An error reaches DDP's C++ only if a callback raises it.
        if then is not None:
            then()
        return (values or [gradients])[0]

    return work.get_future().then(result)
