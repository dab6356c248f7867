"""Takes over the calls of every process group, in PyTorch's dispatcher.

All of them pass there: those of torch.distributed, DTensor, compiled graphs and DDP's C++. And the groups
stay PyTorch's own, which `batch_isend_irecv` needs to make one NCCL group of a batch.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import frames, patch, pytorch, works
from .request import Request


class _Op(NamedTuple):
    name: str
    dst: int | None  # the arguments' positions
    src: int | None
    pairs: bool = False  # Its lists are several calls in one, and not a tensor for each rank.
    coalesced: bool = False  # Each of those is a collective, with one tensor on each side.


_OPS = {
    "allreduce_": _Op("all_reduce", 0, 0, pairs=True),
    "allreduce_coalesced_": _Op("all_reduce", 0, 0, coalesced=True),
    "_allgather_base_": _Op("all_gather", 0, 1),
    "allgather_": _Op("all_gather", 0, 1),
    "allgather_coalesced_": _Op("all_gather", 0, 1, pairs=True),
    "allgather_into_tensor_coalesced_": _Op("all_gather", 0, 1, coalesced=True),
    "_reduce_scatter_base_": _Op("reduce_scatter", 0, 1),
    "reduce_scatter_": _Op("reduce_scatter", 0, 1),
    "reduce_scatter_tensor_coalesced_": _Op("reduce_scatter", 0, 1, coalesced=True),
    "alltoall_base_": _Op("all_to_all", 0, 1),
    "alltoall_": _Op("all_to_all", 0, 1),
    "send": _Op("send", None, 0, pairs=True),
    "recv_": _Op("recv", 0, None, pairs=True),
    "recv_any_source_": _Op("recv", 0, None, pairs=True),
    "broadcast_": _Op("broadcast", 0, 0, pairs=True),
    "reduce_": _Op("reduce", 0, 0),
    "gather_": _Op("gather", 0, 1),
    "gather_into_tensor_": _Op("gather", 0, 1),
    "scatter_": _Op("scatter", 0, 1),
}
_SUM, _AVG = dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value

R = TypeVar("R")
Taker = Callable[[Request], dist.Work | None]


def _leave(request: Request) -> dist.Work | None:
    return request.stock()


class _Thread(threading.local):
    taker: Taker | None = None
    batch: list[tuple[Tensor | None, Callable[[], None]]] | None = None
    """What is to follow the calls of the batch that is being collected, and the tensors that it fills."""
    batch_of: tuple[dist.ProcessGroup, torch.device] | None = None


_thread = _Thread()
_others: Taker = _leave


def take_all(taker: Taker) -> None:
    """Gives `taker` every call that no adapter has declared."""
    global _others
    install()
    _others = taker


class declared:
    """Gives `taker` the calls that this thread makes within a `with` block, once the tap is installed."""

    def __init__(self, taker: Taker) -> None:
        self._taker = taker

    def __enter__(self) -> None:
        self._outer, _thread.taker = _thread.taker, self._taker

    def __exit__(self, *_: object) -> None:
        _thread.taker = self._outer


def pass_on(request: Request) -> dist.Work | None:
    """Makes a call that an adapter was given as if no adapter had declared it."""
    return _others(request)


def unseen(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Calls a function whose collectives the tap is to leave to PyTorch, because they are counted already."""
    outer, _thread.taker = _thread.taker, _leave
    try:
        return function(*args, **kwargs)
    finally:
        _thread.taker = outer


def in_batch() -> bool:
    """Says whether calls are being collected, to start as one."""
    return _thread.batch is not None


def follow(work: dist.Work | None, then: Callable[[], None], fills: Tensor | None = None) -> dist.Work | None:
    """Returns a call's work such that `then` runs once it has been waited for, alone or with its batch."""
    if _thread.batch is not None:
        _thread.batch.append((fills, then))
        return work
    if work is None:
        raise RuntimeError("mxcomm cannot follow a call in a batch that it did not see start")
    return works.Followed(work, [then])


def _tensors(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [t for part in argument for t in _tensors(part)]


def _take_each(taker: Taker, whole: Request, sides: tuple[str, str]) -> dist.Work | None:
    """Offers a coalesced call's collectives one by one. `sides` name the arguments that hold its tensors."""
    if len(whole.dst) == 1:
        return taker(whole)
    left: list[int] = []
    started: list[dist.Work | None] = []
    for index, (dst, src) in enumerate(zip(whole.dst, whole.src, strict=True)):
        part = Request(
            whole.name, whole.group, [dst], [src], whole.async_op, functools.partial(left.append, index)
        )
        part.caller, part.factor, part.coalesced = whole.caller, whole.factor, True
        started.append(taker(part))
    if len(left) == len(started):
        return whole.stock()
    if left:
        rest = ([tensors[index] for index in left] for tensors in (whole.dst, whole.src))
        started.append(whole.stock(**dict(zip(sides, rest, strict=True))))
    return works.Joined([work for work in started if work is not None], whole.dst)


def _outside_batch(group: dist.ProcessGroup, start: Callable[[], dist.Work | None]) -> dist.Work | None:
    """NCCL holds a batch's calls back until its end, and our rounds must wait for each other."""
    if _thread.batch is None or _thread.batch_of is None or _thread.batch_of[0] is not group:
        return start()
    device = _thread.batch_of[1]
    earlier = group._end_coalescing(device)
    try:
        work = start()
    finally:
        group._start_coalescing(device)
    _thread.batch += [(None, functools.partial(_wait, each)) for each in (earlier, work) if each is not None]
    return work


def _wait(work: dist.Work) -> None:
    work.wait()


def _kernel(op: Any, shape: _Op) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    peer_name = next((name for name in ("dst", "src", "root_rank") if name in names), None)
    returns_tensors = len(op._schema.returns) == 2

    def take(taker: Taker, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        group = dist.ProcessGroup.unbox(given["process_group"])
        dst = [] if shape.dst is None else _tensors(args[shape.dst])
        src = [] if shape.src is None else _tensors(args[shape.src])
        if group.size() == 1 or not (src or dst) or keys.has(torch._C.DispatchKey.Meta):
            return op.redispatch(keys, *args, **kwargs)
        made: list[Any] = [None, works.DONE]  # PyTorch's own result, and the Work in it

        def stock(**changes: Any) -> dist.Work | None:
            result = (
                op.redispatch(keys, **(given | changes)) if changes else op.redispatch(keys, *args, **kwargs)
            )
            made[:] = result, (work := dist.Work.unbox(result[1] if returns_tensors else result))
            return work

        request = Request(shape.name, group, dst, src, given.get("async_op", True), stock)
        request.caller, from_python = frames.caller()
        if shape.pairs and len(src or dst) > 1:
            request.several = True
        if peer_name is not None:
            request.peer = given[peer_name]
        if "tag" in given:
            request.tag = given["tag"]
        if "input_split_sizes" in given:
            request.splits = given["output_split_sizes"], given["input_split_sizes"]
        if "reduce_op" in given and (reduction := given["reduce_op"].op()) != _SUM:
            request.factor = 1 / group.size() if reduction == _AVG else None

        if shape.coalesced and len(dst) == len(src):
            sides = names[shape.dst or 0], names[shape.src or 0]
            work = _outside_batch(group, lambda: _take_each(taker, request, sides))
        else:
            work = taker(request)
        if work is made[1] and made[0] is not None:
            return made[0]
        boxed = works.box(work, from_python)
        return (args[0], boxed) if returns_tensors else boxed

    @pytorch.not_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if (taker := _thread.taker or _others) is _leave:
            return op.redispatch(keys & works.BELOW_OURS, *args, **kwargs)
        return take(taker, keys & works.BELOW_OURS, args, kwargs)

    return kernel


def _start_batch(_: None, group: dist.ProcessGroup, device: torch.device | None = None) -> None:
    _thread.batch, _thread.batch_of = [], None if device is None else (group, device)


def _end_batch(stock: Callable[..., dist.Work], *args: object) -> dist.Work:
    batch, _thread.batch, _thread.batch_of = _thread.batch, None, None
    work = stock(*args)  # NCCL gives None for a batch with no call.
    return works.Followed(work or works.DONE, [then for _, then in batch]) if batch else work


@pytorch.not_compiled
def _compiled_batch(keys: Any, *args: Any, **kwargs: Any) -> Any:
    """A compiled `batch_isend_irecv` starts its batch in C++. A receive's own Work may then end at once."""
    outer, _thread.batch = _thread.batch, []
    try:
        op = torch.ops._c10d_functional.batch_p2p_ops.default
        results = op.redispatch(keys & works.BELOW_OURS, *args, **kwargs)
        for fills, then in _thread.batch:
            if fills is not None:
                works.after_wait(fills, then)
    finally:
        _thread.batch = outer
    return results


@functools.cache
def install() -> list[torch.library.Library]:
    patch.after(dist.ProcessGroup, "_start_coalescing", _start_batch)
    patch.wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    calls, compiled = torch.library.Library("c10d", "IMPL"), torch.library.Library("_c10d_functional", "IMPL")
    for name, shape in _OPS.items():
        if hasattr(torch.ops.c10d, name):  # Later releases have more.
            kernel = _kernel(getattr(torch.ops.c10d, name).default, shape)
            calls.impl(name, kernel, "BackendSelect", with_keyset=True)
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        compiled.impl("batch_p2p_ops", _compiled_batch, "BackendSelect", with_keyset=True)
    return [calls, compiled]
