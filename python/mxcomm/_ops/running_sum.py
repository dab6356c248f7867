"""Keeps a gradient that accumulates from being rounded again at every micro-batch.

Without `no_sync`, DDP reduces each parameter's whole gradient after each micro-batch: the mean so far, plus
this rank's new term. Rounding that again and again would lose the small terms. So from the third micro-batch
on, the last result is taken out before the call and added back after it.

That base is our own copy, which is the same on all ranks, and it is used only if all ranks want to. So the
ranks end with the same bits whatever a script does to its gradients. A wrong guess costs only accuracy.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .._compat import pytorch, tap

_MOST_WITNESSES = 3


class _Witness:
    """A parameter, which shows whether the script has cleared the gradients since they were last reduced."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self.waiting, self.carried = weakref.ref(parameter), False, False
        parameter.register_hook(unserializable_hook(pytorch.not_compiled(lambda _: self.look())))

    def look(self) -> None:
        """Is called before backward adds to the gradient. The host waits for a GPU only if there is one."""
        if self.waiting and (parameter := self._parameter()) is not None:
            grad, self.waiting = parameter.grad, False
            self.carried = grad is not None and not pytorch.is_capturing(grad) and bool(grad.any())


class RunningSum:
    """Serves the buffers that one backward pass reduces in place."""

    def __init__(self) -> None:
        self._witnesses: dict[int, _Witness] = {}
        self._bases: dict[Hashable, Tensor] = {}
        self._results: dict[Hashable, Tensor] | None = None
        """This pass's, if it added to earlier ones."""
        self._votes: tuple[Tensor, dist.Work] | None = None

    def begin(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Starts a pass. All ranks call it together, and none waits for the others."""
        carried = False
        for witness in self._witnesses.values():
            witness.look()
            carried, witness.carried = carried or witness.carried, False
        self._bases, self._results = (self._results or {}, {}) if carried else ({}, None)
        against = torch.full([1], not self._bases, dtype=torch.int32, device=device)
        self._votes = against, tap.unseen(dist.all_reduce, against, group=group, async_op=True)

    def take_out(
        self, key: Hashable, buffer: Tensor, parameters: Iterable[Tensor], gain: float
    ) -> Callable[[], object] | None:
        """Takes the base out of a buffer. Returns what to call once the buffer has been reduced, if anything.

        Args:
            gain: is the result's ratio to the ranks' mean.
        """
        self._watch(parameters)
        if self._results is None:
            return None
        if (base := self._bases.pop(key, None)) is not None:
            assert self._votes is not None
            against, work = self._votes
            work.wait()
            buffer.sub_(base.mul_(against == 0), alpha=1 / gain)
        result = self._results[key] = torch.empty_like(buffer) if base is None else base
        return functools.partial(_put_back, buffer, base, result)

    def _watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            witness = self._witnesses.get(id(parameter))
            if witness is None and len(self._witnesses) < _MOST_WITNESSES:
                # An unused parameter would show nothing.
                if parameter.grad is None or parameter.grad.is_sparse:
                    continue
                witness = self._witnesses[id(parameter)] = _Witness(parameter)
            if witness is not None:
                witness.waiting = True


def _put_back(buffer: Tensor, base: Tensor | None, result: Tensor) -> None:
    with torch.no_grad():
        if base is not None:
            buffer.add_(base)
        # The next pass may follow a step that was skipped for an overflow.
        torch.nan_to_num(buffer, 0.0, 0.0, 0.0, out=result)
