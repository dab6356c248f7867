"""The adapter for DTensor's tensor parallelism, tested on PyTorch 2.11 to 2.16.

A compiled graph shows the tap nothing but tensors. So what must stay exact is known by its last dimension,
which eager, compiled and recomputed code have in common.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from . import frames, meshes, patch, reasons
from .frames import Origin
from .request import Request

_exact_widths: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, int], str]]
_exact_widths = weakref.WeakKeyDictionary()
"""For each group, the reason by the name of a call and the last dimension of a rank's tensor."""

# These move a layer's input, or a gradient, however wide that is.
_ACTIVATIONS = {
    ("torch.distributed.tensor.parallel.style", "_prepare_input_fn"),
    ("torch.distributed.tensor._redistribute", "backward"),
}


def objection(request: Request) -> str:
    """Returns the reason why a collective inside a pass must stay exact, if there is one."""
    reason = _exact_widths.get(request.group, {}).get((request.name, request.first.shape[-1]), "")
    return "" if not reason or frames.is_under(_ACTIVATIONS) else reason


def watch() -> None:
    """Notes the layers that are parallelized, and the graphs that are traced, from now on."""
    from torch.distributed.tensor import _redistribute, parallel

    patch.before(parallel.ColwiseParallel, "_apply", _columns)
    patch.before(parallel.RowwiseParallel, "_apply", lambda style, layer, mesh: meshes.imply(mesh, "tp"))
    patch.wrap(_redistribute, "redistribute_local_tensor", _redistribute_locally)


def _keep_exact(mesh: Any, dim: int, call: str, width: int, reason: str) -> None:
    if mesh.get_coordinate() is not None:
        _exact_widths.setdefault(mesh.get_group(dim), {})[call, width] = reason


def _columns(style: Any, layer: nn.Module, mesh: Any) -> None:
    """Only a layer whose output the next does not take as it lies can have that gathered: a model's head."""
    meshes.imply(mesh, "tp")
    stays_local = style.use_local_output and not style.output_layouts[0].is_replicate()
    if isinstance(layer, nn.Linear) and not stays_local:
        _keep_exact(mesh, 0, "all_gather", -(-layer.out_features // mesh.size()), reasons.LOGITS)


def _redistribute_locally(
    stock: Callable[..., Tensor], local: Tensor, spec: Any, *args: Any, **kwargs: Any
) -> Any:
    """A `full_tensor` is on the stack only while its graph is traced, with tensors of another class."""
    if type(local) is not Tensor and local.dim() and frames.origin() is Origin.CHECKPOINT:
        for dim, placement in enumerate(spec.placements):
            padded = -(-spec.shape[-1] // spec.mesh.size(dim))
            call = "all_reduce" if placement.is_partial() else "all_gather"
            for width in (local.shape[-1], padded) if not placement.is_replicate() else ():
                if type(width) is int:  # Asking for the value of a symbolic size would fix it.
                    _keep_exact(spec.mesh, dim, call, width, reasons.CHECKPOINT)
    return stock(local, spec, *args, **kwargs)


def keep_outputs_exact(model: nn.Module, is_exact: Callable[[str], bool]) -> None:
    """A sharded layer's parameters do not travel. What can be kept exact is the gather of its output."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if hasattr(parameter, "device_mesh") and is_exact(name):
            mesh = parameter.device_mesh
            for dim, placement in enumerate(parameter.placements):  # type: ignore[attr-defined]
                if placement.is_shard(0):
                    _keep_exact(
                        mesh, dim, "all_gather", -(-parameter.shape[0] // mesh.size(dim)), reasons.EXACT
                    )
