"""The one data path: takes a plan's steps, with the library's kernels and the group's link."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import pytorch
from .._links.link import Check
from .._native import memory, tensors
from .._native.plan import ALL_GATHER, ALL_REDUCE, MEMORY, Plan
from .._observe import stats
from .kind import Kind

Residual = Callable[[], tuple[Tensor, float]]
"""Returns what rounding has left out of the source so far, and the change of loss scale since."""

Stock = Callable[[Tensor, Tensor], object]
"""Fills a flat destination from a flat source with PyTorch's own collective."""


class Run(NamedTuple):
    """One call, ready to run. On a GPU that only enqueues, on the current stream."""

    kind: Kind
    plan: Plan
    dst: Tensor
    src: Tensor
    check: Check
    counted: bool = False
    draws: int = 0
    """With `seed`, it varies the draws of a stochastic codec."""
    seed: int = 0
    residual: Residual | None = None
    stock: Stock | None = None
    """Takes the place of the plan's steps."""

    def go(self, agreed: Callable[[], None] | None = None) -> None:
        """Calls `agreed`, if any, as soon as the ranks have."""
        kind, plan, result, src, check, counted, draws, seed, residual, stock = self
        dst, src = _apart(result, src, kind)
        if kind.verbatim:
            incoming, outgoing = (tensor.detach().reshape(-1).view(torch.uint8) for tensor in (dst, src))
        else:
            incoming = outgoing = memory.empty_bytes(0 if stock else plan.workspace, src.device)
        if counted:
            stats.record(
                kind.what.name,
                stats.Unencoded(plan, src.itemsize) if stock else plan,
                src,
                kind.options.sample_every,
                kind.link.route,
            )

        kind.group.check_alive()
        agreed = agreed if kind.link.overlaps else None
        try:
            transfer = kind.link.open(plan, kind.facts, check, outgoing, incoming)
            if agreed or residual or stock:  # The first encode would change the residual of a refused call.
                transfer.agree()
            if agreed:
                agreed()
            if stock:
                stock(dst.detach().view(-1), src.detach().view(-1))
            else:
                kept, rescale = residual() if residual else (None, 1.0)
                pointers = (
                    dst.data_ptr(),
                    src.data_ptr(),
                    0 if kept is None else kept.data_ptr(),
                    incoming.data_ptr(),
                )
                numbers = dst.numel(), src.numel(), draws, draws + 1, seed, rescale
                transfer.run(plan, MEMORY.pack(*pointers, pytorch.raw_stream(src), *numbers, *kind.place))
        except BaseException as error:
            kind.group.fail(kind.link, error)
            raise

        if dst is not result:
            with torch.inference_mode():  # The caller's mode does not reach the group's threads.
                result.copy_(dst)
        if transfer.interruption is not None:
            raise transfer.interruption


def _apart(dst: Tensor, src: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Returns packed tensors in which no round overwrites what a later one sends, copying where it must."""
    src = tensors.packed(src)
    if kind.what.pattern >= ALL_REDUCE:
        return src, src
    if tensors.is_packed(dst):
        gap = dst.data_ptr() - src.data_ptr()
        if not -dst.nbytes < gap < src.nbytes:
            return dst, src
        # As in FSDP, a shard lies in its own place. Each chunk of it is read before it is written.
        own_place = -gap == kind.group.rank * src.nbytes and dst.nbytes == kind.group.size * src.nbytes
        if own_place and kind.what.pattern == ALL_GATHER and dst.dtype is src.dtype:
            return dst, src
        if src.nbytes <= dst.nbytes:
            return dst, src.detach().clone()
    return memory.empty(dst.shape, dst.dtype, dst.device), src
