"""A codec for TorchRec's own exchange, which encodes a whole buffer and then splits the bytes."""

import dataclasses
import warnings
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor

from .._compat import torchrec as inside
from .._core import control
from .._core.group import member
from .._native import tensors
from .._native.codec import describe
from .._observe import ledger
from .._ops import codec as ops
from .._policy import names, settings, targets
from ._scheme import Scheme, Way

ADDS_BYTES = (
    "mxcomm: TorchRec's reduce-scatter adds encoded bytes together, so only a cast can fill that slot; "
    "mxcomm.torchrec.compress(model) compresses row-wise tables"
)
_NO_GRADIENT = (
    "mxcomm: no gradient passes through this codec in TorchRec's synchronous collectives; "
    "use mxcomm.torchrec.compress(model)"
)
CASTS = {"none": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass
class Context:
    """One call's state, with the fields that TorchRec reads."""

    codec: str
    row_dim: int
    step: int
    dtype: torch.dtype = torch.float32
    padded_dim_sum_per_rank: list[int] | None = None


class Codec:
    """Has the methods of FBGEMM's `QuantizedCommCodec`, and the names of its arguments."""

    def __init__(self, name: str, way: Way, scheme: Scheme, output_dtype: torch.dtype | None) -> None:
        if names.by_job(way.codec) or not describe(way.codec).group:
            raise ValueError(
                f"mxcomm: {way.codec} needs to know the rows or the peers, which a codec is not told; "
                "use mxcomm.torchrec.compress(model)"
            )
        self._name, self._way, self._scheme, self._output_dtype = name, way, scheme, output_dtype
        self._calls = 0

    @property
    def _comm_precision(self) -> SparseType | None:
        """TorchRec can pad a variable batch for FP8."""
        return SparseType.FP8 if self._way.codec.startswith(("e4m3", "e5m2")) else None

    @property
    def quantized_dtype(self) -> torch.dtype:
        return CASTS.get(self._way.codec, torch.uint8)

    def create_context(self) -> Context:
        options = settings.current()
        # Only the size of a rank's whole buffer is known, and ranks would differ on it: so no min_bytes.
        codec = self._way.codec if options.enabled and self._calls >= options.warmup else "none"
        step = self._calls * dist.get_world_size() + dist.get_rank() if dist.is_initialized() else self._calls
        self._calls += 1
        return Context(codec, describe(codec).group, step)

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: list[int],
        my_rank: int,
        qcomm_ctx: Any = None,
        *,
        ctx: Any = None,
    ) -> tuple[int, int]:
        if input_tensor.dim() == 1:
            return len(input_tensor), 0
        ctx = ctx or qcomm_ctx
        padded = [dim + -dim % self._context(ctx).row_dim for dim in dim_per_rank]
        # Once this is set, TorchRec cannot reshape an empty batch.
        if padded != list(dim_per_rank) and ctx is not None:
            ctx.padded_dim_sum_per_rank = padded
        return padded[my_rank], padded[my_rank] - dim_per_rank[my_rank]

    def calc_quantized_size(self, input_len: int, ctx: Any = None) -> int:
        if self._way.codec in CASTS:
            return input_len
        ctx = self._context(ctx)
        if input_len % ctx.row_dim:
            raise ValueError(
                f"mxcomm: TorchRec is sending {input_len} values, which are not whole groups of {ctx.codec}; "
                "mxcomm.torchrec.compress(model) serves any shape"
            )
        return describe(ctx.codec).size(1, input_len)

    def encode(self, input_tensor: Tensor, ctx: Any = None) -> Tensor:
        """A cast keeps the shape and is differentiable. Any other codec gives flat bytes."""
        group, own = inside.calling_exchange(), self._context(ctx)
        if group is not None and settings.current().enabled:
            control.agree_once(member(group), input_tensor.device, registry=self._scheme)
        own.dtype, scale = input_tensor.dtype, self._way.loss_scale
        values = input_tensor if scale == 1 else input_tensor * scale
        if self._way.codec in CASTS:
            data = values.to(CASTS[own.codec]) if values.is_floating_point() else values
        elif group is not None and ctx is None:
            # Every all-to-all passes a context, and no reduce-scatter does.
            raise ValueError(ADDS_BYTES)
        else:
            if values.requires_grad and torch.is_grad_enabled():
                warnings.warn(_NO_GRADIENT, stacklevel=2)
            values = values if values.dtype in tensors.DTYPES else values.float()
            data = ops.encode(values.reshape(-1), own.codec, step=own.step)
        if values.dtype in tensors.DTYPES:
            sent = ledger.Flat(own.codec, values.numel(), data.nbytes)
            row = ledger.row(
                None, values.device, targets.EMBEDDINGS, "all_to_all", own.codec, name=self._name
            )
            row.count(sent, tensors.packed(values), settings.current().sample_every)
        return data

    def decode(self, input_tensor: Any = None, ctx: Any = None, *, input_grad: Any = None) -> Tensor:
        """TorchRec's protocol calls the tensor `input_grad`."""
        data: Tensor = input_grad if input_tensor is None else input_tensor
        own = self._context(ctx)
        dtype = self._output_dtype or own.dtype
        if self._way.codec in CASTS:
            values = data.to(dtype) if data.is_floating_point() else data
        else:
            count = data.numel() // describe(own.codec).unit * own.row_dim
            values = ops.decode(data, own.codec, [count], dtype if dtype in tensors.DTYPES else torch.float32)
        return values if self._way.loss_scale == 1 else values / self._way.loss_scale

    def _context(self, ctx: Any) -> Context:
        """Without a context of ours, nothing may vary from call to call."""
        if isinstance(ctx, Context):
            return ctx
        codec = self._way.codec if settings.current().enabled else "none"
        return Context(codec, describe(codec).group, 0)
