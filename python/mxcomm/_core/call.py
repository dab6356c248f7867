"""A prepared call: a kind of call and its layout, with the plan and the link's binding of it.

`prepare.py` makes one the first time. After that a call is looked up, and takes the one data path here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import pytorch
from .._links.link import Binding, Check
from .._native import library, memory, tensors
from .._native.bases import Bases
from .._native.plan import ALL_GATHER, ALL_REDUCE, MEMORY, Plan
from .._observe.ledger import Unencoded
from .kind import Kind
from .queue import Job

Residual = Callable[[], tuple[Tensor, float]]
"""Returns what rounding has left out of the source so far, and the change of loss scale since."""

Stock = Callable[[Tensor, Tensor], object]
"""Fills a flat destination from a flat source with PyTorch's own collective."""

Lend = Callable[[Plan, Tensor, int], tuple[Bases, bool]]
"""Chooses the bases for a call of the codec delta by a key, or else by the source.

The ranks agree on the call before any base changes. The flag says that a link need not compare it again.
"""

_PLAIN_TYPES = Tensor, torch.nn.Parameter


class _Bound(NamedTuple):
    request: bytes
    """Is no longer the kind's once the kind has learnt its domains."""
    plan: Plan
    binding: Binding


class PreparedCall:
    """Fills a destination from the ranks' sources, as often as it is called."""

    def __init__(
        self, kind: Kind, send: bytes, recv: bytes, stock: Stock | None = None, lend: Lend | None = None
    ) -> None:
        """Takes the words of two layouts, and refuses bad sizes before the peers commit themselves.

        Args:
            stock: serves if nothing is encoded, since a GPU library's own reduction is then faster.
        """
        self.kind, self._layouts, self._stock, self._lend = kind, (send, recv), stock, lend
        self._in_place = kind.what.pattern >= ALL_REDUCE
        self._bound: list[_Bound | None] = [None, None]  # in the warm-up, and after it
        self._bind(warm=True)

    def __call__(
        self,
        dst: Tensor,
        src: Tensor,
        async_op: bool,
        step: int | None = None,
        forward: bool = True,
        residual: Residual | None = None,
        key: int = 0,
    ) -> dist.Work | None:
        """Makes the call. On a GPU that only enqueues, except under the codec delta.

        `step`, `forward` and `residual` are as for `job`, and `key` as for `run`.
        """
        kind = self.kind
        job = self.job(dst, src, step, forward, residual)
        if key:
            job = functools.partial(job, key=key)  # type: ignore[call-arg]
        if async_op or kind.link.threaded or kind.group.busy_stream or pytorch.is_profiled():
            return self.launch(job, [pytorch.arrived(dst)], [pytorch.arrived(src)], async_op)
        job(None)
        return None

    def launch(
        self,
        job: Job,
        results: Sequence[Tensor],
        others: Sequence[Tensor],
        async_op: bool,
        talks: bool = False,
    ) -> dist.Work | None:
        """Has the group run a job of this call's, or one that holds it, as `Group.launch` describes."""
        kind, talks = self.kind, talks or self.kind.lossless or self.kind.find_domains is not None
        # The framework that makes a declared call also waits for it.
        how = {
            "overlaps": kind.what.overlaps and not talks,
            "talks": talks,
            "fences": kind.check is not Check.ONCE,
        }
        if not pytorch.is_profiled():
            return kind.group.launch(kind.link, job, results, others, async_op, **how)
        with torch.profiler.record_function(f"mxcomm::{kind.what.name}"):
            return kind.group.launch(kind.link, job, results, others, async_op, **how)

    def job(
        self,
        dst: Tensor,
        src: Tensor,
        step: int | None = None,
        forward: bool = True,
        residual: Residual | None = None,
    ) -> Job:
        """Checks the tensors and numbers the call, on the caller's thread. The job that it returns runs it.

        Args:
            step: counts towards the warm-up in place of calls, where a step of training makes many.
            forward: activation checkpointing may make this call a second time.
        """
        kind, group = self.kind, self.kind.group
        plain = _is_plain(src) and (self._in_place or _is_plain(dst))
        if not plain:  # Bad memory is refused before the peers commit themselves.
            src = checked(src)
            dst = src if self._in_place else checked(dst)
            if any(size > 1 and not stride for size, stride in zip(dst.shape, dst.stride(), strict=True)):
                raise ValueError("mxcomm cannot write to an expanded tensor, whose values share memory")
        if not src.is_cuda:
            tensors.follow_threads()
        number, seed = group.count(kind.what.name, forward and kind.repeatable)
        warm = (number if step is None else step) >= kind.options.warmup
        draws = (number * group.size + group.rank) * (1 if kind.exchanges else 2)
        return functools.partial(self.run, dst, src, plain, warm, draws, seed, residual)

    def run(
        self,
        result: Tensor,
        src: Tensor,
        plain: bool = False,
        warm: bool = True,
        draws: int = 0,
        seed: int = 0,
        residual: Residual | None = None,
        agreed: Callable[[], None] | None = None,
        key: int = 0,
    ) -> None:
        """Takes the plan's steps, on the thread and the stream that the call has been given.

        Args:
            draws: with `seed`, varies the draws of a stochastic codec.
            agreed: is called as soon as the ranks have agreed, so that the next call can start.
            key: names the tensor, for its base under the codec delta. With 0 its values find the base.
        """
        kind, group = self.kind, self.kind.group
        if group.failure is not None:
            raise RuntimeError(f"mxcomm: an earlier exchange on this process group failed: {group.failure}")
        if kind.find_domains is not None:  # It happens here, since an asynchronous call must not wait.
            kind.find_domains(kind)
        if (bound := self._bound[warm]) is None or bound.request is not kind.requests[warm]:
            bound = self._bind(warm)
        _, plan, binding = bound
        link = kind.link
        stock = None if plan.encodes or link.threaded else self._stock
        residual = residual if plan.encodes else None

        dst = result
        if not plain or (not self._in_place and -dst.nbytes < dst.data_ptr() - src.data_ptr() < src.nbytes):
            dst, src = self._apart(dst, src)
        sent = Unencoded(plan, src.itemsize) if stock else plan
        stop_clock = kind.row and kind.row.count(sent, src, kind.sample_every, link.route)

        transfer = bases = None
        try:
            if self._lend is not None:
                bases, compared = self._lend(plan, src, key)
            transfer = binding.open(dst, src)
            if bases is not None:
                transfer.tell_lengths = bases.arrived
                if compared:
                    transfer.take_as_agreed()
            # The first encode would change the residual of a refused call.
            if stock or residual or (kind.what.overlaps and link.threaded and link.overlaps):
                transfer.agree()
                if agreed is not None and link.overlaps:
                    agreed()
            if stock:
                stock(dst.detach().view(-1), src.detach().view(-1))
            else:
                kept, rescale = residual() if residual else (None, 1.0)
                arguments = MEMORY.pack(
                    dst.data_ptr(),
                    src.data_ptr(),
                    0 if kept is None else kept.data_ptr(),
                    transfer.workspace(),
                    kind.raw_stream(),
                    dst.numel(),
                    src.numel(),
                    draws,
                    draws + 1,
                    seed,
                    rescale,
                    *kind.place,
                    0 if bases is None else bases.handle,
                )
                for index, (awaits, computes, round) in enumerate(transfer.steps):
                    if awaits:
                        transfer.wait(index)
                    if computes and (error := transfer.compute(index, arguments)):
                        library.check(error)
                    if round is not None:
                        transfer.start(index)
        except BaseException as failure:
            group.fail(link, failure)
            raise
        finally:
            if transfer is not None:
                transfer.close()

        if bases is not None and kind.row is not None:
            kind.row.add_changes(*bases.sent())
        if dst is not result:
            with torch.inference_mode():  # The caller's mode does not reach the group's threads.
                result.copy_(dst)
        if stop_clock:
            stop_clock()
        if transfer.interruption is not None:
            raise transfer.interruption

    def _bind(self, warm: bool) -> _Bound:
        kind = self.kind
        request = kind.requests[warm]
        plan, check = Plan(request, *self._layouts), Check.ONCE if self._lend else kind.check
        bound = self._bound[warm] = _Bound(request, plan, kind.link.bind(plan, kind.facts, check))
        return bound

    def _apart(self, dst: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
        """Returns packed tensors in which no round overwrites what a later one sends, copying if need be."""
        src, group = tensors.packed(src), self.kind.group
        if self._in_place:
            return src, src
        if tensors.is_packed(dst):
            gap = dst.data_ptr() - src.data_ptr()
            if not -dst.nbytes < gap < src.nbytes:
                return dst, src
            # As in FSDP, a shard lies in its own place. Each chunk of it is read before it is written.
            own_place = -gap == group.rank * src.nbytes and dst.nbytes == group.size * src.nbytes
            if own_place and self.kind.what.pattern == ALL_GATHER and dst.dtype is src.dtype:
                return dst, src
            if src.nbytes <= dst.nbytes:
                return dst, src.detach().clone()
        return memory.empty(dst.shape, dst.dtype, dst.device), src


def _is_plain(tensor: Tensor) -> bool:
    """Says quickly that a tensor's values lie in order, in memory that is still there."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        and tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    )


def checked(tensor: Tensor) -> Tensor:
    """Returns the plain memory behind a tensor, or raises an error that says why there is none."""
    tensors.check_memory(tensor := pytorch.arrived(tensor))
    if tensor.is_contiguous():
        tensors.address(tensor)
    return tensor
