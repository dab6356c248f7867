"""Takes over TorchRec's embedding exchanges for the modules whose codecs are `Fused`."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import comm_ops, dist_data
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.types import Awaitable, QuantizedCommCodecs

from . import _channel, _layout, _torchrec_rowwise
from ._autograd import Direction, Pending, Route
from ._layout import Layout
from ._torchrec_scheme import Scheme


class Fused(QuantizedCommCodecs):  # type: ignore[misc]
    """Stands where TorchRec keeps a module's codecs."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme


_REDUCE_SCATTERS = (
    RwPooledEmbeddingDist,
    dist_data.PooledEmbeddingsReduceScatter,
    dist_data.VariableBatchPooledEmbeddingsReduceScatter,
)


def assign(module: nn.Module, fused: Fused, row_wise: bool) -> None:
    """Replaces the codecs of an exchange, or of a module that will create one at first use."""
    adds = {"_codecs": isinstance(module, _REDUCE_SCATTERS), "_cross_codecs": False, "_intra_codecs": True}
    if type(module).__module__.startswith("torchrec."):
        for field in adds.keys() & vars(module).keys():
            if row_wise or not adds[field]:
                setattr(module, field, fused)
            elif isinstance(getattr(module, field), Fused):
                setattr(module, field, None)


class _Arrival(Awaitable[Tensor]):  # type: ignore[misc]
    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self._pending = pending

    def _wait_impl(self) -> Tensor:
        return self._pending.wait()


def _directions(group: dist.ProcessGroup, scheme: Scheme) -> tuple[Direction, Direction]:
    factor = 1 / group.size() if comm_ops.get_gradient_division() else 1
    return Direction(scheme.forward.codec), Direction(scheme.backward.codec, factor)


def _start(name: str, layout: Layout, src: Tensor, group: dist.ProcessGroup, scheme: Scheme) -> _Arrival:
    ways, dtypes = _directions(group, scheme), (src.dtype, scheme.output_dtype or src.dtype)
    return _Arrival(
        Pending(Route(_channel.of(group), f"torchrec.{name}", layout, *ways, *dtypes, async_op=True), src)
    )


# The parameters of the next functions have the names that TorchRec gives them.


def _pooled(
    src: Tensor,
    group: dist.ProcessGroup,
    scheme: Scheme,
    batch_size_per_rank: list[int],
    dim_sum_per_rank: list[int],
    **_: Any,
) -> _Arrival:
    layout = _layout.pooled(tuple(batch_size_per_rank), tuple(dim_sum_per_rank), group.rank())
    return _start("pooled", layout, src, group, scheme)


def _variable_batch(
    src: Tensor,
    group: dist.ProcessGroup,
    scheme: Scheme,
    batch_size_per_rank_per_feature: list[list[int]],
    batch_size_per_feature_pre_a2a: list[int],
    emb_dim_per_rank_per_feature: list[list[int]],
    **_: Any,
) -> _Arrival:
    def flat(blocks: list[list[tuple[int, int]]]) -> _layout.Side:
        return _layout.stacked((sum(rows * cols for rows, cols in itertools.chain(*blocks)),), blocks)

    own_dims = emb_dim_per_rank_per_feature[group.rank()]
    # A rank that holds no table gets an empty list.
    batches = batch_size_per_rank_per_feature or [[]] * group.size()
    send = flat([list(zip(batch, own_dims, strict=False)) for batch in batches])
    own_batches = iter(batch_size_per_feature_pre_a2a)
    recv = flat([[(next(own_batches), dim) for dim in dims] for dims in emb_dim_per_rank_per_feature])
    return _start("pooled", Layout(send, recv), src.reshape(-1), group, scheme)


def _sequence(
    src: Tensor,
    group: dist.ProcessGroup,
    scheme: Scheme,
    forward_recat_tensor: Tensor,
    backward_recat_tensor: Tensor,
    lengths_after_sparse_data_all2all: Tensor,
    input_splits: list[int],
    output_splits: list[int],
    variable_batch_size: bool = False,
) -> _Arrival:
    size, width, lengths = group.size(), src.shape[1], lengths_after_sparse_data_all2all
    if features := lengths.shape[0]:
        # From feature by feature to rank by rank.
        runs = lengths.view(-1) if variable_batch_size else lengths.view(features * size, -1).sum(1)
        src = _Permute.apply(src, runs.long() * width, forward_recat_tensor, backward_recat_tensor)
    # The splits are those of the indices, which came the other way.
    layout = Layout(
        _layout.split("input", tuple(src.shape), output_splits, size),
        _layout.split("output", (sum(input_splits), width), input_splits, size),
    )
    return _start("sequence", layout, src, group, scheme)


class _Permute(torch.autograd.Function):
    """Reorders runs of values."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, runs: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        runs, values, _ = torch.ops.fbgemm.permute_1D_sparse_data(
            order, runs, src.reshape(-1), None, src.numel()
        )
        ctx.save_for_backward(runs, inverse, order)
        return values.view_as(src)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Permute.apply(grad, *ctx.saved_tensors), None, None, None


def _reduce_scatter(src: Tensor, group: dist.ProcessGroup, scheme: Scheme, **sizes: Any) -> _Arrival:
    ways, dtype = _directions(group, scheme), scheme.output_dtype or src.dtype
    return _Arrival(_torchrec_rowwise.start(src, _channel.of(group), *ways, dtype, **sizes))


class _Scale(torch.autograd.Function):
    """Multiplies values and gradients by separate factors."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: float, backward: float) -> Tensor:
        ctx.factor = backward
        return values if forward == 1 else values * forward

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.factor, None, None


def _divert(name: str, ours: Callable[..., Awaitable[Tensor]]) -> None:
    stock = getattr(dist_data, name)
    names = list(inspect.signature(stock).parameters)

    @torch._disable_dynamo
    def fused(*args: Any, **kwargs: Any) -> Awaitable[Tensor]:
        given = dict(zip(names, args, strict=False)) | kwargs
        src, group, scheme = given.pop(names[0]), given.pop("group"), given.pop("codecs").scheme
        # Managed-collision modules send indices this way.
        if group.size() == 1 or not src.is_floating_point():
            return stock(src, group=group, **given)
        forward, backward = scheme.forward.loss_scale, scheme.backward.loss_scale
        if forward == backward == 1:
            return ours(src, group, scheme, **given)
        result = ours(_Scale.apply(src, forward, 1 / backward), group, scheme, **given)
        result.callbacks.append(lambda values: _Scale.apply(values, 1 / forward, backward))
        return result

    @functools.wraps(stock)
    def choose(*args: Any, **kwargs: Any) -> Awaitable[Tensor]:
        return (fused if isinstance(kwargs.get("codecs"), Fused) else stock)(*args, **kwargs)

    setattr(dist_data, name, choose)


@functools.cache
def install() -> None:
    """Wraps the functions that TorchRec's exchange modules call, because those modules are made lazily."""
    _divert("alltoall_pooled", _pooled)
    _divert("variable_batch_alltoall_pooled", _variable_batch)
    _divert("alltoall_sequence", _sequence)
    for name in (
        "reduce_scatter_base_pooled",
        "reduce_scatter_v_pooled",
        "reduce_scatter_v_per_feature_pooled",
    ):
        _divert(name, _reduce_scatter)
