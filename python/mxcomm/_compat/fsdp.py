"""FSDP2's records of its parameters."""

import functools
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn


class Shard(NamedTuple):
    """One parameter's part of each rank's share of a buffer."""

    record: object
    values: int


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
    _tell_shards()
    group._reduce_scatter_comm = comm


@functools.cache
def _tell_shards() -> None:
    """FSDP leaves out parameters with no gradient, may order the rest by type, and tells a comm neither."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    stock = module.foreach_reduce

    @functools.wraps(stock)
    def foreach_reduce(records: list[Any], *args: Any, **kwargs: Any) -> Any:
        for comm in (*args, *kwargs.values()):
            if type(comm).__module__.startswith("mxcomm."):
                comm.shards = [Shard(r, r.padded_sharded_param_size.numel()) for r in records]
        return stock(records, *args, **kwargs)

    module.foreach_reduce = foreach_reduce  # type: ignore[assignment]
