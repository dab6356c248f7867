"""Translates TorchRec's QCommsConfig to our codecs."""

from typing import NamedTuple

import torch
from fbgemm_gpu.quantize_utils import RoundingMode
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig

from .._policy import names

_FBGEMM_GROUP = 32
_CASTS = {CommType.FP32: "none", CommType.FP16: "fp16", CommType.BF16: "bf16"}


class Way(NamedTuple):
    codec: str
    loss_scale: float = 1.0  # applied before encoding, and undone after decoding


class Scheme(NamedTuple):
    forward: Way
    backward: Way
    output_dtype: torch.dtype | None = None  # of the forward result, if it is not the input's


def parse(codec: str | QCommsConfig, backward_codec: str | None) -> Scheme:
    if not isinstance(codec, QCommsConfig):
        return Scheme(Way(names.spelling(codec)), Way(names.backward_of(codec, backward_codec)))
    if backward_codec is not None:
        raise ValueError("mxcomm: a QCommsConfig sets both directions, so it takes no backward_codec")
    c = codec
    fp8_backward = "e4m3fn" if c.fp8_bwd_uses_143 else "e5m2"
    rounding = RoundingMode(RoundingMode.even if c.mx4_rounding_mode is None else c.mx4_rounding_mode).name

    def way(
        precision: CommType, scale: float | None, mx4_group: int | None, fp8: str, fp8_group: int | None
    ) -> Way:
        if precision in _CASTS:
            # FBGEMM applies a loss scale to its 16-bit types alone.
            return Way(_CASTS[precision], scale if scale and precision is not CommType.FP32 else 1.0)
        codecs = {
            CommType.MX4: f"mx4:{mx4_group or _FBGEMM_GROUP}:{rounding}",
            CommType.FP8: f"{fp8}:{fp8_group or _FBGEMM_GROUP}",
            CommType.INT8: f"int8:{_FBGEMM_GROUP}",
        }
        return Way(names.spelling(codecs[precision]))

    has_output_dtype = c.output_dtype is not None and c.forward_precision in (CommType.FP8, CommType.MX4)
    return Scheme(
        way(c.forward_precision, c.forward_loss_scale, c.mx4_quantize_dim, "e4m3fn", c.fp8_quantize_dim),
        way(
            c.backward_precision,
            c.backward_loss_scale,
            c.mx4_quantize_dim_bwd,
            fp8_backward,
            c.fp8_quantize_dim_bwd,
        ),
        c.output_dtype.as_dtype() if has_output_dtype else None,
    )
