"""Brings DDP's buckets and TorchRec's exchanges to the router."""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import ddp
from .._compat.tap import Call
from .._ops.buffers import Part
from .._policy.targets import EMBEDDINGS, GRADIENTS
from .router import Router


def watch_ddp(router: Router) -> None:
    exact = WeakIdKeyDictionary()

    def named(parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in parameters:
            if router.patterns.match(name):
                exact[parameter] = True

    if router.switched_off(GRADIENTS):  # Even a hook that rounds nothing may change DDP's bits.
        ddp.watch_groups(router.replicated.add)
    else:
        hook_for = functools.partial(_Buckets, router, exact)
        ddp.hook_all(hook_for, named if router.options.exact else None, router.note)


class _Buckets:
    """The hook of one model."""

    def __init__(self, router: Router, exact: WeakIdKeyDictionary, group: dist.ProcessGroup) -> None:
        self._router, self._group, self._exact = router, group, exact
        self._steps = 0

    def __call__(self, bucket: dist.GradBucket, reduction: str) -> torch.futures.Future[Tensor]:
        gradients, group = bucket.buffer(), self._group

        def stock() -> dist.Work | None:
            terms = gradients.mul_(1 / group.size()) if reduction == "AVG" else gradients
            return dist.all_reduce(terms, group=group, async_op=True)  # type: ignore[no-any-return]

        # DDP views complex parameters as real.
        parts = tuple(Part(p.numel() * (1 + p.is_complex()), p in self._exact) for p in bucket.parameters())
        # After the first step DDP gives all ranks rank 0's buckets, so one check a step is enough.
        options = {"step": self._steps, "vouched": self._steps > 0 and bucket.index() > 0}
        self._steps += bucket.is_last()
        call = Call("all_reduce", group, [gradients], [gradients], stock, reduction=reduction)
        if group.size() == 1:
            work = stock()
        else:
            work = self._router.carry(call, GRADIENTS, (parts,), forward=False, overlaps=True, **options)
        assert work is not None
        # An error reaches DDP's C++ only if a callback raises it.
        return work.get_future().then(lambda done: (done.value() or [gradients])[0])


def watch_torchrec(router: Router) -> None:
    from .._compat import torchrec as inside  # Only a job that has imported TorchRec comes here.

    if not router.switched_off(EMBEDDINGS):
        inside.watch(functools.partial(_compress, router))


def _compress(router: Router, model: nn.Module) -> None:
    from .. import torchrec
    from .._compat import torchrec as inside

    for module in inside.sharded_modules(model):
        if inside.has_own_codecs(module):
            router.note("the script gives TorchRec its own codecs, which are used in place of ours")
        else:
            router.check_ranks()
            torchrec.compress(module, router.options.codec(EMBEDDINGS))
