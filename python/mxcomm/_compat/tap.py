"""Takes over the calls of every process group, in PyTorch's dispatcher.

All of them pass there: those of torch.distributed, DTensor, compiled graphs and DDP's C++. And the groups
stay PyTorch's own, which `batch_isend_irecv` needs to make one NCCL group of a batch.
"""

import contextlib
import dataclasses
import datetime
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import frames, patch, pytorch


class _Op(NamedTuple):
    name: str
    dst: int | None  # the arguments' positions
    src: int | None
    pairs: bool = False  # Its lists are several calls in one, and not a tensor for each rank.


_OPS = {
    "allreduce_": _Op("all_reduce", 0, 0, pairs=True),
    "allreduce_coalesced_": _Op("all_reduce", 0, 0, pairs=True),
    "_allgather_base_": _Op("all_gather", 0, 1),
    "allgather_": _Op("all_gather", 0, 1),
    "allgather_coalesced_": _Op("all_gather", 0, 1, pairs=True),
    "allgather_into_tensor_coalesced_": _Op("all_gather", 0, 1, pairs=True),
    "_reduce_scatter_base_": _Op("reduce_scatter", 0, 1),
    "reduce_scatter_": _Op("reduce_scatter", 0, 1),
    "reduce_scatter_tensor_coalesced_": _Op("reduce_scatter", 0, 1, pairs=True),
    "alltoall_base_": _Op("all_to_all", 0, 1),
    "alltoall_": _Op("all_to_all", 0, 1),
    "send": _Op("send", None, 0, pairs=True),
    "recv_": _Op("recv", 0, None, pairs=True),
    "recv_any_source_": _Op("recv", 0, None, pairs=True),
    "broadcast_": _Op("broadcast", 0, 0),
    "reduce_": _Op("reduce", 0, 0),
    "gather_": _Op("gather", 0, 1),
    "gather_into_tensor_": _Op("gather", 0, 1),
    "scatter_": _Op("scatter", 0, 1),
}
_REDUCTIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


@dataclasses.dataclass
class Call:
    """A collective, send or receive that has not started. A side is one tensor, or one for each rank."""

    name: str
    group: dist.ProcessGroup
    dst: list[Tensor]
    src: list[Tensor]
    stock: Callable[..., dist.Work | None]
    """Makes the call as PyTorch would, with any arguments changed that are given by name."""
    async_op: bool = True
    reduction: str = "SUM"
    caller: str = ""
    several: bool = False
    """It is many calls in one."""
    peer: int = -1  # or the root
    tag: int = 0
    splits: tuple[Sequence[int], Sequence[int]] = (), ()  # of dst and src
    encoded: bool = False
    """Is set by whoever makes the call with a codec."""

    @property
    def first(self) -> Tensor:
        return (self.src or self.dst)[0]

    @property
    def whole(self) -> list[Tensor]:
        """The larger side, which is the same on all ranks of a reduction or gather."""
        return self.dst if self.name in ("all_gather", "recv") else self.src


Handler = Callable[[Call], dist.Work | None]


class _Thread(threading.local):
    claim: Handler | None = None
    batch: list[Callable[[], None]] | None = None


_thread = _Thread()
_others: Handler | None = None
# C++ keeps only its half of a Work that was written in Python, and would then wait for ever.
_unfinished: set["_Followed"] = set()


def take_all(handler: Handler) -> None:
    """Gives `handler` every call that nothing claims."""
    global _others
    _others = handler
    _install()


@contextlib.contextmanager
def claim(handler: Handler) -> Iterator[None]:
    """Gives `handler` the calls that this thread makes meanwhile."""
    _install()
    outer, _thread.claim = _thread.claim, handler
    try:
        yield
    finally:
        _thread.claim = outer


def in_batch() -> bool:
    """Says whether calls are being collected, to start as one."""
    return _thread.batch is not None


def follow(work: dist.Work | None, then: Callable[[], None]) -> dist.Work | None:
    """Returns a call's work such that `then` runs once it has been waited for, alone or with its batch."""
    if _thread.batch is not None:
        _thread.batch.append(then)
        return work
    if work is None:
        raise RuntimeError("mxcomm cannot follow a receive in a batch that compiled code has started")
    return _Followed(work, [then])


class _Followed(dist.Work):
    def __init__(self, work: dist.Work, then: list[Callable[[], None]]) -> None:
        super().__init__()
        self._work, self._then = work, then

    def _finish(self) -> None:
        _unfinished.discard(self)
        while self._then:
            self._then.pop(0)()

    def wait(self, timeout: datetime.timedelta = datetime.timedelta()) -> bool:
        done = self._work.wait(timeout)
        self._finish()
        return done

    def is_completed(self) -> bool:
        if done := self._work.is_completed():
            self._finish()
        return done

    def get_future(self) -> Any:
        def finish(done: Any) -> Any:
            value = done.value()
            self._finish()
            return value

        return self._work.get_future().then(finish)

    def is_success(self) -> bool:
        return self._work.is_success()

    def exception(self) -> Any:
        return self._work.exception()

    def result(self) -> list[Tensor]:
        return self._work.result()

    def _source_rank(self) -> int:
        return self._work._source_rank()


class _Done(dist.Work):
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


_DONE = _Done()


def _tensors(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [t for part in argument for t in _tensors(part)]


def _kernel(op: Any, shape: _Op) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    returns_tensors = len(op._schema.returns) == 2
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @pytorch.not_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        handler, caller, keys = _thread.claim or _others, frames.caller(), keys & below
        if handler is None or caller.startswith("mxcomm.") or keys.has(torch._C.DispatchKey.Meta):
            return op.redispatch(keys, *args, **kwargs)
        given, results = dict(zip(names, args, strict=False), **kwargs), []

        def stock(**changes: Any) -> dist.Work | None:
            result = (
                op.redispatch(keys, **(given | changes)) if changes else op.redispatch(keys, *args, **kwargs)
            )
            results.append((result, work := dist.Work.unbox(result[1] if returns_tensors else result)))
            return work

        dst, src = ([] if at is None else _tensors(args[at]) for at in (shape.dst, shape.src))
        group = dist.ProcessGroup.unbox(given["process_group"])
        call = Call(shape.name, group, dst, src, stock, given.get("async_op", True), caller=caller)
        call.several = shape.pairs and len(src or dst) > 1
        call.peer = next((given[name] for name in ("dst", "src", "root_rank") if name in given), -1)
        call.tag = given.get("tag", 0)
        call.splits = given.get("output_split_sizes", ()), given.get("input_split_sizes", ())
        if "reduce_op" in given:
            call.reduction = _REDUCTIONS[given["reduce_op"].op()]
        work = handler(call) if group.size() > 1 and (src or dst) else stock()

        if results and work is results[-1][1]:
            return results[-1][0]
        if work is not None:
            _unfinished.add(work := work if isinstance(work, _Followed) else _Followed(work, []))
        boxed = (work or _DONE).boxed()
        return (args[0], boxed) if returns_tensors else boxed

    return kernel


def _start_batch(*_: object) -> None:
    _thread.batch = []


def _end_batch(stock: Callable[..., dist.Work], *args: object) -> dist.Work:
    then, _thread.batch = _thread.batch, None
    return _Followed(stock(*args), then) if then else stock(*args)


@functools.cache
def _install() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, shape in _OPS.items():
        if hasattr(torch.ops.c10d, name):  # Later releases have more.
            kernel = _kernel(getattr(torch.ops.c10d, name).default, shape)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    patch.after(dist.ProcessGroup, "_start_coalescing", _start_batch)
    patch.wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    return library
