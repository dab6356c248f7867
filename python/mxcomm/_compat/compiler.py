"""torch.compile's tracer. Importing it takes seconds, so only code that is being traced does."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .groups import AnyGroup, resolve

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_GROUP, NOT_A_MEMBER = "", "\n"
"""Stand in for a group's name."""


def while_tracing(function: F) -> F:
    """Is `torch.compiler.assume_constant_result`: the tracer calls the function, and keeps its result.

    After a graph break its caller may run untraced. It then returns None.
    """

    def constant(*args: Any) -> Any:
        return function(*args) if _tracer() is not None else None

    constant.__name__ = function.__name__
    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return constant  # type: ignore[return-value]


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


@while_tracing
def needs_one_graph() -> bool:
    return bool(_tracer().one_graph or _tracer().error_on_graph_break)


@while_tracing
def suits_ordered_ops() -> bool:
    """Is false where a graph break is allowed, and serves better.

    A checkpointed block would keep the op's result instead of repeating it. DDP cuts the graph up, and
    with backends other than Inductor takes the token that orders the ops for one of a part's results.
    """
    in_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return needs_one_graph() or (_tracer().output.is_root_tracer() and not in_ddp)


def _variable(name: str) -> Any:
    return _tracer().output.current_tx.symbolic_locals[name].realize()


def traced_local(name: str) -> object:
    """Returns the object in a variable of the function being traced. PyTorch 2.11 passes only constants."""
    return _variable(name).value


@while_tracing
def vary_together(name: str) -> None:
    """Makes all integers of the list in a variable symbolic, should the function be compiled again.

    The tracer does so only for those that it has seen change, which among many ranks takes many graphs.
    """
    from torch._dynamo import pgo

    sizes = _variable(name)
    for index in range(len(sizes.items) if sizes.source else 0):
        entry = pgo.FrameStateSizeEntry.make_scalar(-1)
        pgo.process_automatic_dynamic(_tracer(), f"{sizes.source.name}[{index}]", entry)


def explain_break(reason: str) -> None:
    """Under `fullgraph=True`, where a graph break is an error, raises it now with this reason."""
    if needs_one_graph():
        torch._dynamo.graph_break(msg=reason)


def group_name(group: AnyGroup) -> str | None:
    """Is `groups.resolve` as far as it can be traced. Returns None if no name leads back to the group."""
    if group is None:
        return DEFAULT_GROUP
    if isinstance(group, str):
        return group or None
    if isinstance(group, int):
        return NOT_A_MEMBER if group == dist.GroupMember.NON_GROUP_MEMBER else None
    if isinstance(group, dist.ProcessGroup):
        return group.group_name if _is_registered() else None
    mesh, dim = group if isinstance(group, tuple) and len(group) == 2 else (group, None)
    if not isinstance(mesh, DeviceMesh) or (dim is None and mesh.ndim > 1):
        return None
    if not mesh._dim_group_names:
        return NOT_A_MEMBER
    return mesh._dim_group_names[mesh.mesh_dim_names.index(dim) if isinstance(dim, str) else dim or 0]


@while_tracing
def _is_registered() -> bool:
    """A group that was made by hand has no name, or that of the group which it wraps."""
    group: Any = traced_local("group")
    group = getattr(group, "real_obj", group)
    with contextlib.suppress(RuntimeError):
        return resolve(group.group_name) is group
    return False


def outside_function() -> contextlib.AbstractContextManager[Any]:
    """Hides from `pytorch.may_be_recomputed` the autograd function that runs a compiled graph."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)
