"""Process groups and their backends."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from . import patch

AnyGroup = dist.ProcessGroup | DeviceMesh | tuple[DeviceMesh, int] | str | None
"""The ways in which PyTorch's calls name a group. None is the default group."""

Messages = list[tuple[int, torch.Tensor]]
"""Each has its peer."""

world = c10d._world
"""Its `default_pg` is the default group, or None."""

# PyTorch 2.13 renamed these, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _NoDefaultGroup(ValueError, RuntimeError):
    """PyTorch's own calls raise the first."""


def resolve(group: AnyGroup) -> dist.ProcessGroup | None:
    """Returns the process group, or None if this rank is not in it."""
    if group is None:
        if (default := world.default_pg) is None:
            raise _NoDefaultGroup("mxcomm: call torch.distributed.init_process_group first")
        return default
    if isinstance(group, dist.ProcessGroup | torch._C._distributed_c10d.Backend):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if isinstance(group, str):
        return c10d._resolve_process_group(group)  # type: ignore[arg-type]
    mesh, dim = group if isinstance(group, tuple) and len(group) == 2 else (group, None)
    if not isinstance(mesh, DeviceMesh) or (dim is None and mesh.ndim > 1):
        raise ValueError(f"mxcomm: {group!r} is no process group, and no single dimension of a mesh")
    return None if mesh.get_coordinate() is None else mesh.get_group(dim)


class Abilities(NamedTuple):
    """What a group's backend for one device can do."""

    tagged: bool
    """It matches messages in host memory by tag, from any thread, and takes one shorter than its box."""
    batches: bool
    """It can start many sends and receives as one. On a GPU, waiting then holds a stream and not the host."""
    fake: bool
    """It is PyTorch's fake backend: no rank is at the other end, as in a dry run."""


def backend_for_calls(group: Any, device: torch.device) -> Any:
    """Returns what takes a group's calls without a detour through the dispatcher, and so through the tap."""
    if type(group) is not dist.ProcessGroup:
        return weakref.proxy(group)  # What is kept for a group must not keep the group alive.
    try:
        return group._get_backend(device)
    except RuntimeError:
        raise ValueError(f"mxcomm: the process group has no backend for tensors on {device}") from None


def backend_of(group: Any, device: torch.device) -> Any:
    backend = backend_for_calls(group, device) if type(group) is dist.ProcessGroup else group
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


def abilities(group: Any, device: torch.device) -> Abilities:
    backend = backend_of(group, device)
    fake = isinstance(backend, torch._C._distributed_c10d.FakeProcessGroup)
    batches = backend is not group and getattr(backend, "supports_coalescing", False)
    return Abilities(isinstance(backend, getattr(dist, "ProcessGroupGloo", ())), batches, fake)


def _options(kind: Any, async_op: bool) -> Any:
    options = kind()
    options.asyncOp = async_op
    return options


# With async_op False, NCCL launches on the caller's stream and returns no Work, which saves the host time.
ALL_REDUCE_OPTIONS, ALL_GATHER_OPTIONS, ALL_TO_ALL_OPTIONS = (
    {async_op: _options(kind, async_op) for async_op in (False, True)}
    for kind in (c10d.AllreduceOptions, c10d.AllgatherOptions, c10d.AllToAllOptions)
)


def all_gather_of(backend: Any) -> Callable[..., dist.Work | None]:
    """Returns a backend's all-gather into one tensor, which takes the output, the input and options."""
    return backend._allgather_base  # type: ignore[no-any-return]


def broadcast(backend: Any, data: torch.Tensor, root: int, async_op: bool) -> dist.Work | None:
    options = _options(c10d.BroadcastOptions, async_op)
    options.rootRank = root
    return backend.broadcast([data], options)  # type: ignore[no-any-return]


def post(backend: Any, able: Abilities, sends: Messages, receives: Messages) -> dist.Work | list[dist.Work]:
    """Starts sends and receives: as one, where the backend can do that."""

    def each() -> list[dist.Work]:
        works = [backend.recv([data], peer, 0) for peer, data in receives]
        return works + [backend.send([data], peer, 0) for peer, data in sends]

    return _as_one(backend, each) if able.batches and (sends or receives) else each()


def all_gather_each(
    backend: Any, able: Abilities, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> dist.Work | list[dist.Work]:
    """Starts an all-gather for each output and input: as one, where the backend can do that."""

    def each() -> list[Any]:
        return [all_gather_of(backend)(dst, src, ALL_GATHER_OPTIONS[False]) for dst, src in pairs]

    return _as_one(backend, each) if able.batches else each()


def _as_one(backend: Any, calls: Callable[[], object]) -> dist.Work:
    backend._start_coalescing()
    try:
        calls()
    finally:
        work: dist.Work = backend._end_coalescing()
    return work


def wait_for(started: Any) -> None:
    """Waits for what a backend's call has returned: a Work, a list of them, or None."""
    for work in started if isinstance(started, list) else [started]:
        if work is not None:
            work.wait()


@functools.cache
def watch_ends(ending: Callable[[dist.ProcessGroup, bool], None]) -> None:
    """Tells `ending` of each group that is about to be destroyed or aborted, and whether it is aborted."""
    patch.before(dist.ProcessGroup, "shutdown", lambda group: ending(group, False))
    patch.before(dist.ProcessGroup, "abort", lambda group: ending(group, True))


def store(group: Any) -> dist.Store | None:
    """A bare backend has none."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return group.get_group_store()  # type: ignore[no-any-return]
    return None


def is_of_this_job(group: dist.ProcessGroup) -> bool:
    """Is false for a group that met through a store of its own, whatever ranks PyTorch lists for it."""
    if (own := store(group)) is None or world.default_pg is None:
        return True
    inner = (getattr(each, "_underlying_non_prefix_store", each) for each in (own, store(world.default_pg)))
    return operator.is_(*inner)


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    """Is None for a group that was made without the default one."""
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def find(name: str, ranks: list[int] | None) -> dist.ProcessGroup:
    """Returns this job's group of these ranks; of several, the one of this name."""
    groups = [group for group in c10d._world.pg_group_ranks if global_ranks(group) == ranks]
    if not groups:
        raise RuntimeError(f"mxcomm: the state was saved for a group of ranks {ranks}: make that group first")
    return next((group for group in groups if group.group_name == name), groups[-1])


class World(NamedTuple):
    store: dist.Store
    rank: int
    size: int
    has_met: bool = False
    """All ranks have just waited for each other, as gloo's do when they connect."""


def watch_default(changed: Callable[[World | None], None]) -> None:
    """Tells `changed` of each new default group, and gives it None when that goes."""

    def tell(*just_made: object) -> None:
        if (group := c10d._world.default_pg) is None:
            changed(None)
        elif dist.get_backend() == "fake":  # In a dry run this process is all there is.
            changed(World(dist.HashStore(), 0, 1))
        else:
            has_met = bool(just_made) and "gloo" in dist.get_backend_config()
            changed(World(c10d._get_default_store(), group.rank(), group.size(), has_met))

    patch.after(c10d, "_update_default_pg", tell)
    tell()


def factor(op: object, ranks: int) -> float | None:
    """Returns what a reduction multiplies its sum by, or None if the operation is no sum."""
    if op == dist.ReduceOp.SUM:
        return 1.0
    if op == dist.ReduceOp.AVG:
        return 1 / ranks
    # FSDP's set_gradient_divide_factor asks for a PREMUL_SUM. isinstance is true of the plain constants too,
    # and PyTorch 2.11 shows the factor only here.
    given = op.__getstate__()[1] if type(op) is dist.ReduceOp else None  # type: ignore[index]
    return given if isinstance(given, float) and given else None


def sparse_bytes(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes
