"""The names that device meshes and pipelines give to process groups."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from . import patch

names: weakref.WeakKeyDictionary[dist.ProcessGroup, list[str]] = weakref.WeakKeyDictionary()
pipelines: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def watch() -> None:
    """Notes the meshes and pipeline stages that are made from now on. A script need not keep them."""
    patch.after(DeviceMesh, "__init__", lambda _, mesh, *args: _note(mesh))
    for maker in "from_group", "_unflatten":
        patch.after(DeviceMesh, maker, lambda mesh, *args: _note(mesh))
    patch.on_import("torch.distributed.pipelining", _watch_stages)
    for group in c10d._world.pg_names:  # These were made before.
        if group.group_desc.startswith("mesh_") and not group.group_desc.startswith("mesh_dim_"):
            names[group] = [group.group_desc.removeprefix("mesh_")]


def _note(mesh: Any) -> None:
    groups = {name: group for group, name in c10d._world.pg_names.items()}
    for name, key in zip(mesh.mesh_dim_names or (), getattr(mesh, "_dim_group_names", ()), strict=False):
        if key in groups and name not in names.setdefault(groups[key], []):
            names[groups[key]].append(name)


def _watch_stages() -> None:
    from torch.distributed.pipelining.stage import _PipelineStageBase

    def note(_: None, stage: Any, *args: Any) -> None:
        if (group := stage.group or dist.group.WORLD) is not None:
            pipelines.add(group)

    patch.after(_PipelineStageBase, "__init__", note)
