"""The adapter for DistributedDataParallel, tested on PyTorch 2.11 to 2.16.

It puts a hook on every model, which gives way to the script's own.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from . import patch, pytorch

Hook = Callable[[dist.GradBucket, bool], torch.futures.Future[Tensor]]
"""Takes a bucket, and whether to average it. If not, it is to be summed."""
Named = Callable[[Iterable[tuple[str, Tensor]]], None]
_BUILT_IN = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}


class _Slot:
    """A reducer takes only one hook, for good."""

    def __init__(self, hook: Hook, group: dist.ProcessGroup) -> None:
        self.hook, self.group = hook, weakref.ref(group)
        self.given: Callable[[dist.GradBucket], torch.futures.Future[Tensor]] | None = None
        self.counts_ranks = False
        """Under `join`, the mean is of the ranks that still have input."""
        self.count: dist.Work | None = None

    @pytorch.not_compiled
    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if self.given is not None:
            return self.given(bucket)
        if not self.counts_ranks:
            return self.hook(bucket, True)
        if self.count is not None:  # A rank that never had input sends only zeros.
            self.count.wait()
            bucket.buffer().div_(self.count.result()[0][0])
        return self.hook(bucket, False)


_slots: weakref.WeakKeyDictionary[dist.Reducer, _Slot] = weakref.WeakKeyDictionary()


def hook_all(
    hook_for: Callable[[dist.ProcessGroup], Hook | None],
    named: Named,
    note: Callable[[str], None],
) -> None:
    """`named` learns the parameters of each model. One for which there is no hook is left as it is.

    The hooks leave no trace in a pickle.
    """
    register = patch.need(dist, "_register_comm_hook")

    def made(_: None, model: Any, *args: Any) -> None:
        named(model.module.named_parameters(remove_duplicate=False))
        if (hook := hook_for(model.process_group)) is not None:
            _slots[model.reducer] = slot = _Slot(hook, model.process_group)
            register(model.reducer, slot, _Slot.reduce)

    def own_hook(stock: Callable[..., None], reducer: dist.Reducer, *args: Any) -> None:
        if (slot := _slots.get(reducer)) is None or slot.given:
            return stock(reducer, *args)
        hook: Any
        state, hook = args if len(args) == 2 else (slot.group(), _BUILT_IN[args[0].name])
        slot.given = functools.partial(hook, state)
        return note(f"the script has its own DDP hook, {hook.__qualname__}, which is used in place of ours")

    def regrouped(_: None, model: Any, *args: Any) -> None:
        if (hook := hook_for(model.process_group)) and (slot := _slots.get(model.reducer)):
            slot.hook, slot.group = hook, weakref.ref(model.process_group)

    def joins(_: None, join: Any, *args: Any) -> None:
        for model in join._joinables:
            if isinstance(model, DistributedDataParallel) and (slot := _slots.get(model.reducer)):
                slot.counts_ranks = model._join_config.enable and not model._divide_by_initial_world_size

    def counts(_: None, reducer: dist.Reducer, work: dist.Work, *args: Any) -> None:
        if slot := _slots.get(reducer):
            slot.count = work

    patch.after(DistributedDataParallel, "_ddp_init_helper", made)
    patch.after(DistributedDataParallel, "_update_process_group", regrouped)
    patch.after(Join, "__init__", joins)
    patch.after(dist.Reducer, "_set_forward_pass_work_handle", counts)
    patch.wrap(dist, "_register_comm_hook", own_hook)
    patch.wrap(dist, "_register_builtin_comm_hook", own_hook)


def watch_replicate(named: Named) -> None:
    """Gives `named` the parameters of each model under `replicate`, whose DDP knows them only by number."""
    from torch.distributed._composable.replicate import _ReplicateState

    patch.before(
        _ReplicateState, "init", lambda _, model, *args: named(model.named_parameters(remove_duplicate=False))
    )
