"""Compressed exchanges for TorchRec models."""

from collections.abc import Iterable

from torch import nn
from torchrec.distributed.fbgemm_qcomm_codec import QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import CommOp, QuantizedCommCodecs

from .._compat import torchrec as inside
from . import _codec, _fused, _scheme

__all__ = ["compress", "qcomm_codecs_registry"]

_POOLED = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
_SEQUENCE = CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
_REDUCE_SCATTER = CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER
_NAMES = {_POOLED: "pooled", _SEQUENCE: "sequence", _REDUCE_SCATTER: "row_wise"}


def compress(
    model: nn.Module,
    codec: str | QCommsConfig = "mx4:8",
    backward_codec: str | None = None,
    *,
    row_wise: bool = True,
) -> None:
    """Gives a sharded model's embedding exchanges the fused kernels, in place, for any shape.

    Call it on every rank, after `DistributedModelParallel` and again after any resharding.

    Args:
        codec: for embeddings; a `QCommsConfig` sets both directions.
        backward_codec: for gradients; by default mx4:16 after mx4:8, and otherwise `codec`.
        row_wise: also compress the reduce-scatter of row-wise tables, which decodes before it adds.
    """
    scheme = _scheme.parse(codec, backward_codec)
    sharded = inside.sharded_modules(model)
    if not sharded:
        raise ValueError(
            "mxcomm: the model has no sharded embeddings; wrap it in DistributedModelParallel first"
        )
    _fused.install()
    slots = [_POOLED, _SEQUENCE, _REDUCE_SCATTER] if row_wise else [_POOLED, _SEQUENCE]
    for module in sharded:
        inside.set_registry(module, {slot.name: _fused.Fused(scheme) for slot in slots})
        _fused.assign(module, scheme, row_wise)


def qcomm_codecs_registry(
    codec: str | QCommsConfig = "mx4:8",
    backward_codec: str | None = None,
    *,
    comm_ops: Iterable[CommOp] | None = None,
) -> dict[str, QuantizedCommCodecs]:
    """Returns codecs for a sharder's `qcomm_codecs_registry`, which TorchRec's own exchange then calls.

    That exchange needs each message to be whole groups, and raises otherwise; `compress` does not.

    Args:
        codec: for embeddings; a `QCommsConfig` sets both directions.
        backward_codec: for gradients; by default mx4:16 after mx4:8, and otherwise `codec`.
        comm_ops: the slots to fill, by default the pooled and the sequence all-to-all. By default, too, a
            `QCommsConfig` keeps the codec that TorchRec gives it for reduce-scatter.
    """
    scheme = _scheme.parse(codec, backward_codec)
    registry: dict[str, QuantizedCommCodecs] = {}
    if comm_ops is None:
        comm_ops = [_POOLED, _SEQUENCE]
        if isinstance(codec, QCommsConfig):
            registry = get_qcomm_codecs_registry(codec, [_REDUCE_SCATTER]) or {}
    for slot in map(CommOp, comm_ops):
        if (
            slot is _REDUCE_SCATTER
            and not {scheme.forward.codec, scheme.backward.codec} <= _codec.CASTS.keys()
        ):
            raise ValueError(_codec.ADDS_BYTES)
        name = f"torchrec_codec.{_NAMES[slot]}"
        forward = _codec.Codec(f"{name}.forward", scheme.forward, scheme, scheme.output_dtype)
        backward = _codec.Codec(f"{name}.backward", scheme.backward, scheme, None)
        registry[slot.name] = QuantizedCommCodecs(forward, backward)
    return registry
