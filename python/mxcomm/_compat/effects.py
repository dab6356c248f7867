"""Custom ops that a compiled graph makes exactly once each, in the program's order, used or not."""

import functools
from typing import Any

import torch

from .compiler import while_tracing

_ORDERED = torch._library.effects.EffectType.ORDERED
_ops: list[Any] = []


def keep_in_order(op: torch.library.CustomOpDef) -> None:
    op.register_effect(_ORDERED)
    _ops.append(op._opoverload)


@while_tracing
@functools.cache
def prepare() -> None:
    """Closes the gaps in PyTorch's handling of ordered ops, for ours alone."""
    from torch._functorch import partitioners
    from torch._inductor import lowering, utils

    force_save, is_unsafe = partitioners.force_save_effectful_ops, utils.is_cudagraph_unsafe_fx_node

    def is_ours(node: torch.fx.Node) -> bool:
        return partitioners.is_with_effects(node) and node.args[1] in _ops

    def force_save_ours(joint_module: torch.fx.GraphModule) -> None:
        """Before 2.16, PyTorch tries to repeat a checkpointed one, and makes a graph that cannot run."""
        for node in joint_module.graph.nodes:
            if is_ours(node):
                node.meta.pop("recompute", None)
        force_save(joint_module)

    partitioners.force_save_effectful_ops = force_save_ours
    # Inductor does not see an ordered op's `cudagraph_unsafe` tag, and would capture it.
    utils.is_cudagraph_unsafe_fx_node = lambda fx_node: is_ours(fx_node) or is_unsafe(fx_node)
    for op in _ops:
        lowering.lowerings[op] = functools.partial(_lower, lowering.fallback_handler(op, False))


def _lower(fallback: Any, *args: Any, **kwargs: Any) -> Any:
    """Older Inductors file the order under a buffer's name, seek it under an operation's, and so reorder."""
    from torch._inductor.virtualized import V

    graph = V.graph
    before, previous = len(graph.operations), graph.effectful_ops.get(_ORDERED)
    result = fallback(*args, **kwargs)
    if previous is not None:
        for operation in graph.operations[before:]:
            graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
    return result
