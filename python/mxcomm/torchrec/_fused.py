"""Takes over TorchRec's embedding exchanges for the modules whose codecs are `Fused`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import comm_ops
from torchrec.distributed.types import Awaitable, NoOpQuantizedCommCodec, QuantizedCommCodecs

from .._compat import pytorch
from .._compat import torchrec as inside
from .._core.group import Group, member
from .._core.kind import Collective
from .._native import layout
from .._native.layout import Layout
from .._native.plan import ALL_GATHER, EXCHANGE, POOLED, REDUCE_SCATTER
from .._ops.autograd import Pending, Route, Way
from .._policy.targets import EMBEDDINGS
from ._scheme import Scheme


class _Bypassed(NoOpQuantizedCommCodec):  # type: ignore[misc]
    """Is reached only by an exchange that `install` has not diverted."""

    def encode(self, input_tensor: Tensor, ctx: Any = None) -> Tensor:
        warnings.warn(
            "mxcomm compresses nothing in an exchange that TorchRec makes in a way it does not know",
            stacklevel=2,
        )
        return input_tensor


class Fused(QuantizedCommCodecs):  # type: ignore[misc]
    """Stands where TorchRec keeps a module's codecs."""

    widths: tuple[int, ...] = ()
    """Of the features in a row of a reduce-scatter."""

    def __init__(self, scheme: Scheme, widths: tuple[int, ...] = ()) -> None:
        super().__init__(_Bypassed(), _Bypassed())
        self.scheme, self.widths = scheme, widths


def assign(module: nn.Module, scheme: Scheme, row_wise: bool) -> None:
    """Replaces the codecs of a sharded module's exchanges, and of the parts that make one at first use."""
    widths: tuple[int, ...] = ()
    for part in inside.descendants(module):
        # An exchange comes just after the part that made it, which alone knows the features.
        if (known := inside.feature_widths(part)) is not None:
            widths = known
        for field, sums in inside.codec_fields(part).items():
            if row_wise or not sums:
                setattr(part, field, Fused(scheme, widths if sums else ()))
            elif isinstance(getattr(part, field), Fused):
                setattr(part, field, None)


# Each of these takes the arguments of one of TorchRec's functions, by their names there. It returns the
# exchange's name, its pattern forward and backward, its source, and the layouts of its two ends.
Exchange = tuple[str, int, int, Tensor, Layout, Layout]


def _pooled(
    src: Tensor, group: Group, batch_size_per_rank: list[int], dim_sum_per_rank: list[int], **_: Any
) -> Exchange:
    return (
        "pooled",
        POOLED,
        POOLED,
        src,
        *layout.pooled(batch_size_per_rank, dim_sum_per_rank, group.rank, group.size),
    )


def _by_feature(batches: Sequence[Sequence[int]], dims: Sequence[int], group: Group) -> Layout:
    """Lays out each rank's batch of each feature. A rank that holds no table gets empty lists."""
    heights = [rows for batch in batches for rows in batch[: len(dims)]]
    return layout.matrices(heights, [dims if heights else []] * group.size)


def _variable_batch(
    src: Tensor,
    group: Group,
    batch_size_per_rank_per_feature: list[list[int]],
    batch_size_per_feature_pre_a2a: list[int],
    emb_dim_per_rank_per_feature: list[list[int]],
    **_: Any,
) -> Exchange:
    dims = emb_dim_per_rank_per_feature
    send = _by_feature(batch_size_per_rank_per_feature, dims[group.rank], group)
    recv = layout.matrices(batch_size_per_feature_pre_a2a[: sum(map(len, dims))], dims)
    return "pooled", EXCHANGE, EXCHANGE, src.reshape(-1), send, recv


def _sequence(
    src: Tensor,
    group: Group,
    forward_recat_tensor: Tensor,
    backward_recat_tensor: Tensor,
    lengths_after_sparse_data_all2all: Tensor,
    input_splits: list[int],
    output_splits: list[int],
    variable_batch_size: bool = False,
    **_: Any,
) -> Exchange:
    size, width, lengths = group.size, src.shape[1], lengths_after_sparse_data_all2all
    if features := lengths.shape[0]:
        # From feature by feature to rank by rank.
        runs = lengths.view(-1) if variable_batch_size else lengths.view(features * size, -1).sum(1)
        src = _Permute.apply(src, runs.long() * width, forward_recat_tensor, backward_recat_tensor)
    # The splits are those of the indices, which came the other way.
    send = layout.split("input", src.shape, output_splits, size)
    recv = layout.split("output", (sum(input_splits), width), input_splits, size)
    return "sequence", EXCHANGE, EXCHANGE, src, send, recv


def _row_wise(
    src: Tensor,
    group: Group,
    widths: Sequence[int] = (),
    input_splits: Sequence[int] | None = None,
    batch_size_per_rank_per_feature: Sequence[Sequence[int]] | None = None,
    embedding_dims: Sequence[int] = (),
) -> Exchange:
    """Sums the ranks' partial embeddings, each sample on its own rank. Its backward is an all-gather."""
    shape: tuple[int, ...]
    if batch_size_per_rank_per_feature is None:
        shards = layout.split("input", src.shape, input_splits, group.size)._replace(more=widths)
        shape = (shards.sizes[group.rank], *src.shape[1:])
    else:
        src, shards = src.reshape(-1), _by_feature(batch_size_per_rank_per_feature, embedding_dims, group)
        shape = (layout.values_by_rank(shards)[group.rank],)
    return "row_wise", REDUCE_SCATTER, ALL_GATHER, src, shards, shards._replace(shape=shape)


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


class _Scale(torch.autograd.Function):
    """Multiplies values and gradients by separate factors."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: float, backward: float) -> Tensor:
        ctx.factors = backward, forward
        return values if forward == 1 else values * forward

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Scale.apply(grad, *ctx.factors), None, None


@pytorch.not_compiled
def _exchange(
    arrange: Callable[..., Exchange],
    stock: Callable[..., Awaitable[Tensor]],
    src: Tensor,
    group: dist.ProcessGroup | None,
    codecs: Fused,
    **sizes: Any,
) -> Awaitable[Tensor]:
    ranks, scheme = member(group), codecs.scheme
    if ranks.size == 1 or not src.is_floating_point():  # Managed-collision modules send indices this way.
        return stock(src, group=group, **sizes)
    if inside.is_left_out is not None and inside.is_left_out(ranks.process_group):
        return stock(src, group=group, **sizes)
    forward, backward = scheme.forward.loss_scale, scheme.backward.loss_scale
    if scaled := not forward == backward == 1:
        src = _Scale.apply(src, forward, 1 / backward)
    name, pattern, transpose, src, send, recv = arrange(src, ranks, widths=codecs.widths, **sizes)
    factor = 1 / ranks.size if comm_ops.get_gradient_division() else 1.0
    there = Way(
        Collective(f"torchrec.{name}.forward", pattern, scheme.forward.codec, target=EMBEDDINGS),
        recv,
        scheme.output_dtype or src.dtype,
    )
    back = Way(
        Collective(f"torchrec.{name}.backward", transpose, scheme.backward.codec, factor, target=EMBEDDINGS),
        send,
        src.dtype,
    )
    pending = Pending(Route(ranks, there, back, async_op=True), src)
    request = inside.Request(ranks.process_group, pending._token, pending.wait)
    if scaled:
        request.callbacks.append(lambda values: _Scale.apply(values, 1 / forward, backward))
    return request


@functools.cache
def install() -> None:
    """Wraps the functions that TorchRec's exchange modules call, because those modules are made lazily."""
    arrangements: dict[str, Callable[..., Exchange]] = {
        "alltoall_pooled": _pooled,
        "variable_batch_alltoall_pooled": _variable_batch,
        "alltoall_sequence": _sequence,
        "reduce_scatter_base_pooled": _row_wise,
        "reduce_scatter_v_pooled": _row_wise,
        "reduce_scatter_v_per_feature_pooled": _row_wise,
    }
    for name, arrange in arrangements.items():
        inside.divert(name, Fused, functools.partial(_exchange, arrange))
