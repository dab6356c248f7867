"""Differentiable all-reduce, all-gather and reduce-scatter, for tensor and sequence parallelism.

Each returns its result and leaves its input unchanged. Gradients are those of the sum of all ranks' losses,
as in PyTorch's differentiable collectives. `backward_codec` and `async_op` are as for `mxcomm.all_to_all`.
"""

from typing import Literal, overload

import torch.distributed as dist
from torch import Tensor

from ._compat.groups import AnyGroup
from ._ops import reduce_routes
from ._ops.autograd import Pending
from ._ops.reduce import Op
from ._policy import names

__all__ = ["all_gather", "all_reduce", "reduce_scatter"]


@overload
def all_reduce(
    input: Tensor,
    op: Op = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[False] = ...,
) -> Tensor: ...
@overload
def all_reduce(
    input: Tensor,
    op: Op = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[True],
) -> Pending: ...
def all_reduce(
    input: Tensor,
    op: Op = dist.ReduceOp.SUM,
    group: AnyGroup = None,
    *,
    codec: str = names.FORWARD,
    backward_codec: str | None = None,
    async_op: bool = False,
) -> Tensor | Pending:
    """Returns the SUM or AVG of the ranks' inputs. Its backward is the same all-reduce."""
    return reduce_routes.start(reduce_routes.REDUCE, input, op, 0, group, codec, backward_codec, async_op)


@overload
def all_gather(
    input: Tensor,
    dim: int = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[False] = ...,
) -> Tensor: ...
@overload
def all_gather(
    input: Tensor,
    dim: int = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[True],
) -> Pending: ...
def all_gather(
    input: Tensor,
    dim: int = 0,
    group: AnyGroup = None,
    *,
    codec: str = names.FORWARD,
    backward_codec: str | None = None,
    async_op: bool = False,
) -> Tensor | Pending:
    """Returns the ranks' inputs, of one shape, joined along `dim`. Its backward is a reduce-scatter."""
    op = dist.ReduceOp.SUM
    return reduce_routes.start(reduce_routes.GATHER, input, op, dim, group, codec, backward_codec, async_op)


@overload
def reduce_scatter(
    input: Tensor,
    op: Op = ...,
    dim: int = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[False] = ...,
) -> Tensor: ...
@overload
def reduce_scatter(
    input: Tensor,
    op: Op = ...,
    dim: int = ...,
    group: AnyGroup = ...,
    *,
    codec: str = ...,
    backward_codec: str | None = ...,
    async_op: Literal[True],
) -> Pending: ...
def reduce_scatter(
    input: Tensor,
    op: Op = dist.ReduceOp.SUM,
    dim: int = 0,
    group: AnyGroup = None,
    *,
    codec: str = names.FORWARD,
    backward_codec: str | None = None,
    async_op: bool = False,
) -> Tensor | Pending:
    """Returns this rank's equal part, along `dim`, of the SUM or AVG. Its backward is an all-gather."""
    return reduce_routes.start(reduce_routes.SCATTER, input, op, dim, group, codec, backward_codec, async_op)
