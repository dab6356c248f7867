"""The differentiable reductions: each with its transpose."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.groups import AnyGroup
from .._core.group import Group
from .._core.kind import Collective
from .._native.layout import RUNS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from .._policy import names
from . import compiled
from .autograd import Pending, Route, Way
from .graph import Arguments, Differentiable, rules
from .reduce import Op, stock_of

REDUCE, GATHER, SCATTER = "functional.all_reduce", "functional.all_gather", "functional.reduce_scatter"
_PATTERNS = {
    REDUCE: (ALL_REDUCE, ALL_REDUCE),
    GATHER: (ALL_GATHER, REDUCE_SCATTER),
    SCATTER: (REDUCE_SCATTER, ALL_GATHER),
}


def start(
    name: str,
    src: Tensor,
    op: Op,
    dim: int,
    group: AnyGroup,
    codec: str,
    backward_codec: str | None,
    async_op: bool,
) -> Tensor | Pending:
    if (known := compiled.op_name(op)) not in ("SUM", "AVG"):
        raise ValueError(f"mxcomm: {name} takes ReduceOp.SUM or ReduceOp.AVG, not {op!r}")
    if known == "AVG" and not (src.is_floating_point() or src.is_complex()):
        raise TypeError(f"mxcomm: {name} cannot average {src.dtype}")
    if name != REDUCE:
        if not -src.dim() <= dim < src.dim():
            raise IndexError(f"mxcomm: {name} has no dimension {dim} in a tensor of {src.dim()} dimensions")
        dim %= src.dim()
    return compiled.differentiable(
        src, group, Arguments(name, codec, backward_codec, op=known, dim=dim), async_op
    )


def _result_shape(rank: int, size: int, given: Arguments, shape: Sequence[int]) -> tuple[int, ...]:
    result = list(shape)
    if given.name == GATHER:
        result[given.dim] *= size
    elif given.name == SCATTER:
        result[given.dim] //= size
    return tuple(result)


def _route(
    group: Group, given: Arguments, shape: tuple[int, ...], dtype: torch.dtype, async_op: bool
) -> Route:
    name, dim = given.name, given.dim
    if name == SCATTER and shape[dim] % group.size:
        raise ValueError(
            f"mxcomm: dimension {dim}, of size {shape[dim]}, does not divide among {group.size} ranks"
        )
    result = _result_shape(group.rank, group.size, given, shape)
    if name == REDUCE:
        recv = Layout(result, SEGMENTS, (math.prod(shape),), more=(0,))
    else:
        recv = Layout(result, RUNS, [math.prod(shape if name == GATHER else result)] * group.size)
    factor = 1 / group.size if given.op == "AVG" else 1.0

    def way(direction: str, pattern: int, codec: str, layout: Layout) -> Way:
        stock = stock_of(group, pattern, compiled.OPS[given.op])
        return Way(Collective(f"{name}.{direction}", pattern, codec, factor), layout, dtype, stock, dim)

    pattern, transpose = _PATTERNS[name]
    if name == GATHER and names.is_delta(given.codec):  # Gradients are then exact too, unless asked.
        forward, codec = names.DELTA, names.spelling(given.backward_codec or "none")
    else:
        forward, codec = names.spelling(given.codec), names.backward_of(given.codec, given.backward_codec)
    there = way("forward", pattern, forward, recv)
    return Route(group, there, way("backward", transpose, codec, recv._replace(shape=shape)), async_op)


rules.update(dict.fromkeys(_PATTERNS, Differentiable(_route, _result_shape)))
