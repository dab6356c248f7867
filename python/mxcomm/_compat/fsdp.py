"""FSDP2's records of its parameters, and the moments at which it sends them."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import frames, patch, pytorch, tap
from .frames import Origin


class Shard(NamedTuple):
    """One parameter's part of each rank's share of a buffer."""

    record: Any
    values: int
    name: str | None  # of the parameter, unless this is padding
    dims: int


class Buffer(NamedTuple):
    """What one of FSDP's collectives carries."""

    shares: Sequence[Sequence[Shard]] | None
    """Of each rank, or one that holds for all. It is None where a tensor subclass fills the buffer."""
    for_pass: bool = True
    """No copy of it outlasts a forward or backward pass."""
    premultiplier: float | None = None


Server = Callable[[tap.Call, Buffer], dist.Work | None]


def is_own(call: tap.Call) -> bool:
    """Tells FSDP's calls from those of a hook or comm that the script has given it."""
    return call.caller.startswith("torch.distributed.fsdp.")


def parameter_groups(model: nn.Module) -> list[Any]:
    """Returns FSDP's groups of parameters, each of which has its own buffers. A unit may have several."""
    from torch.distributed.fsdp import FSDPModule  # Slow to import, and already loaded by its users.

    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    if not states:
        raise TypeError(f"mxcomm: apply FSDP2's fully_shard to the {type(model).__name__} first")
    groups = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return list({id(group): group for unit in groups for group in unit if group is not None}.values())


def sharded_parameters(group: Any) -> dict[object, Tensor]:
    """Returns a group's parameters by the record that a `Shard` has."""
    return {record: record.sharded_param for record in group.fsdp_params}


def process_groups(group: Any) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """Returns the ranks that share the parameters out, and those that hold replicas."""
    mesh = group.mesh_info
    return getattr(mesh, "shard_process_group", None), getattr(mesh, "replicate_process_group", None)


def set_reduce_scatter(group: Any, comm: Any) -> None:
    """Is `set_custom_reduce_scatter`, for one group. Before each call, `comm.shards` lists the buffer."""
    _watch()
    group._reduce_scatter_comm = comm


def serve(server: Server, group: Any = None) -> None:
    """Gives `server` the collectives of a group of parameters, or of all groups that have none."""
    global _others
    _watch()
    if group is None:
        _others = server
    else:
        for record in group.fsdp_params:
            record._mxcomm_server = server


def allocate_with(empty: Callable[[Sequence[int], torch.dtype, torch.device], Tensor]) -> None:
    """Makes `empty` the source of the buffers of FSDP's default comms."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllocMixin

    patch.wrap(DefaultAllocMixin, "allocate", lambda _, comm, size, dtype, device: empty(size, dtype, device))


_others: Server | None = None
_rounded: weakref.WeakSet[object] = weakref.WeakSet()  # the groups whose gathered copy is rounded


def _shard(record: Any) -> Shard:
    if (shard := getattr(record, "_mxcomm_shard", None)) is None:
        name = record._param_fqn or record._module_info.param_name
        shard = Shard(record, record.padded_sharded_param_size.numel(), name, len(record._orig_size))
        if record._param_fqn:  # The first pass gives it the whole name.
            record._mxcomm_shard = shard
    return shard


def _unshard(stock: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    records, state = group.fsdp_params, group._training_state.name
    if not records or (server := getattr(records[0], "_mxcomm_server", _others)) is None:
        return stock(group, *args, **kwargs)
    for_pass = state != "IDLE" or bool(frames.origin() & (Origin.PASS | Origin.PIPELINE))
    if not for_pass and group in _rounded:  # The script wants to read the parameters.
        group.wait_for_unshard()
        group._to_sharded()
    # No backward pass will free this copy, so it is what the script finds in `parameters()`.
    stays = not pytorch.is_training() and (not group._reshard_after_forward or group._use_post_forward_mesh)

    def gather(call: tap.Call) -> dist.Work | None:
        shards = list(map(_shard, records))
        if group._sharded_state.name == "SHARDED_POST_FORWARD":
            shards = [s._replace(values=s.record._sharded_post_forward_param_data.numel()) for s in shards]
        else:
            _rounded.discard(group)
        extended = any(hasattr(record._sharded_local_tensor, "fsdp_pre_all_gather") for record in records)
        work = server(call, Buffer(None if extended else [shards], for_pass and not stays))
        if call.encoded:
            _rounded.add(group)
        return work

    with tap.claim(gather):
        return stock(group, *args, **kwargs)


def _reduce(stock: Callable[..., Any], records: list[Any], *args: Any, **kwargs: Any) -> Any:
    """FSDP leaves out parameters with no gradient, may order the rest by type, and tells a comm neither."""
    shards = list(map(_shard, records))
    for comm in (*args, *kwargs.values()):
        if type(comm).__module__.startswith("mxcomm."):
            comm.shards = shards
    if (server := getattr(records[0], "_mxcomm_server", _others)) is None:
        return stock(records, *args, **kwargs)
    divisor = dict(zip(_parameters(stock)[1:], args, strict=False), **kwargs)["gradient_divide_factor"]
    buffer = Buffer([shards], premultiplier=divisor and 1 / divisor)
    with tap.claim(lambda call: server(call, buffer)):
        return stock(records, *args, **kwargs)


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


@functools.cache
def _watch() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    patch.wrap(module, "foreach_reduce", _reduce)
    patch.wrap(module.FSDPParamGroup, "unshard", _unshard)
