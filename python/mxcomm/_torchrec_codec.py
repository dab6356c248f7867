"""A codec for TorchRec's own exchange, which encodes a whole buffer and then splits the bytes."""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor

from . import _channel, _codec, _native, _settings, _stats
from ._native import Piece
from ._torchrec_scheme import Scheme, Way

ADDS_BYTES = (
    "mxcomm: TorchRec's reduce-scatter adds encoded bytes together, so no mxcomm codec can fill that slot; "
    "mxcomm.torchrec.compress(model) compresses row-wise tables"
)


@dataclasses.dataclass
class Context:
    """One call's state, with the fields that TorchRec reads."""

    codec: str
    row_dim: int
    step: int
    dtype: torch.dtype = torch.float32
    padded_dim_sum_per_rank: list[int] | None = None


class Codec:
    quantized_dtype = torch.uint8
    _comm_precision = None  # TorchRec compares it with FBGEMM's FP8, which it pads for.

    def __init__(self, name: str, way: Way, scheme: Scheme, output_dtype: torch.dtype | None) -> None:
        if _channel.is_policy(way.codec) or not _native.describe(way.codec).group:
            raise ValueError(
                f"mxcomm: {way.codec} needs to know the rows or the peers, which a codec is not told; "
                "use mxcomm.torchrec.compress(model)"
            )
        self._name, self._way, self._scheme, self._output_dtype = name, way, scheme, output_dtype
        self._calls = 0

    def create_context(self) -> Context:
        settings = _settings.current()
        # Only the size of a rank's whole buffer is known, and ranks would differ on it.
        codec = self._way.codec if settings.compresses(self._calls, settings.min_bytes) else "none"
        step = self._calls * dist.get_world_size() + dist.get_rank() if dist.is_initialized() else self._calls
        self._calls += 1
        return Context(codec, _native.describe(codec).group, step)

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, ctx: Context
    ) -> tuple[int, int]:
        padded = [dim + -dim % ctx.row_dim for dim in dim_per_rank]
        # Once this is set, TorchRec cannot reshape an empty batch.
        if padded != list(dim_per_rank):
            ctx.padded_dim_sum_per_rank = padded
        return padded[my_rank], padded[my_rank] - dim_per_rank[my_rank]

    def calc_quantized_size(self, input_len: int, ctx: Context | None = None) -> int:
        ctx = _required(ctx)
        if input_len % ctx.row_dim:
            raise ValueError(
                f"mxcomm: TorchRec is sending {input_len} values, which are not whole groups of {ctx.codec}; "
                "mxcomm.torchrec.compress(model) serves any shape"
            )
        return _native.encoded_size(ctx.codec, 1, input_len)

    def encode(self, input_tensor: Tensor, ctx: Context | None = None) -> Tensor:
        ctx = _required(ctx)
        if input_tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "mxcomm: TorchRec's synchronous collectives pass no gradient through a codec; "
                "use mxcomm.torchrec.compress(model)"
            )
        if dist.is_initialized():
            _channel.of(None).agree_once(input_tensor.device, registry=self._scheme)
        ctx.dtype = input_tensor.dtype
        values = _native.packed(input_tensor).view(-1)
        if self._way.loss_scale != 1:
            values = values * self._way.loss_scale
        count = values.numel()
        size = self.calc_quantized_size(count, ctx)
        _stats.record(self._name, ctx.codec, values, [Piece(0, 1, count, count)], values.nbytes, size)
        return _codec.encode(values, ctx.codec, step=ctx.step)

    def decode(self, input_grad: Tensor, ctx: Context | None = None) -> Tensor:
        ctx = _required(ctx)
        count = input_grad.numel() // _native.describe(ctx.codec).unit * ctx.row_dim
        values = _codec.decode(input_grad, ctx.codec, [count], self._output_dtype or ctx.dtype)
        return values if self._way.loss_scale == 1 else values.div_(self._way.loss_scale)


def _required(ctx: Context | None) -> Context:
    # Every all-to-all passes a context, and no reduce-scatter does.
    if ctx is None:
        raise ValueError(f"{ADDS_BYTES}. Elsewhere, pass the result of create_context()")
    return ctx
