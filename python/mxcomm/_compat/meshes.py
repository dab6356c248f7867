"""The names that device meshes and pipelines give to process groups."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from . import patch

names: weakref.WeakKeyDictionary[dist.ProcessGroup, list[str]] = weakref.WeakKeyDictionary()
implied: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()
"""What a dimension with no name is used for."""
pipelines: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
claimed: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
"""The groups on which an adapter names all the activations, so that any other call is exact."""


def describe(group: dist.ProcessGroup) -> str:
    known = names.get(group) or ["all" if group is dist.group.WORLD else "unnamed"]
    return f"{'/'.join(known)} ({group.size()})"


def imply(mesh: DeviceMesh, name: str) -> None:
    if mesh.ndim == 1 and mesh.get_coordinate() is not None:
        implied[mesh.get_group()] = name


def watch() -> None:
    """Notes the meshes that are made from now on. A script need not keep them."""
    patch.after(DeviceMesh, "__init__", lambda _, mesh, *args: _note(mesh))
    for maker in "from_group", "_unflatten":
        patch.after(DeviceMesh, maker, lambda mesh, *args: _note(mesh))
    for group in c10d._world.pg_names:  # These were made before.
        if group.group_desc.startswith("mesh_") and not group.group_desc.startswith("mesh_dim_"):
            names[group] = [group.group_desc.removeprefix("mesh_")]


def _note(mesh: Any) -> None:
    groups = {name: group for group, name in c10d._world.pg_names.items()}
    for name, key in zip(mesh.mesh_dim_names or (), getattr(mesh, "_dim_group_names", ()), strict=False):
        if key in groups and name not in names.setdefault(groups[key], []):
            names[groups[key]].append(name)


def watch_pipelines() -> None:
    """Notes the groups of the stages that are made from now on."""
    from torch.distributed.pipelining import stage

    def note(_: None, stage: Any, *args: Any) -> None:
        if (group := stage.group or dist.group.WORLD) is not None:
            pipelines.add(group)

    patch.after(patch.need(stage, "_PipelineStageBase"), "__init__", note)


def pipeline_of(edge: dist.ProcessGroup) -> dist.ProcessGroup:
    """Returns the group of the stages that send on this one. From 2.16 each edge can have its own."""
    if edge in pipelines or edge not in c10d._world.pg_group_ranks:
        return edge
    ranks = set(c10d._world.pg_group_ranks[edge])
    around = [group for group in pipelines if ranks <= set(c10d._world.pg_group_ranks.get(group, ()))]
    return min(around, key=lambda group: group.group_name, default=edge)
