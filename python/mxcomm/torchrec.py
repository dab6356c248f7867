"""Compressed exchanges for TorchRec models."""

from collections.abc import Iterable, Iterator

from torch import nn
from torchrec.distributed.fbgemm_qcomm_codec import QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import CommOp, QuantizedCommCodecs, ShardedModule

from . import _torchrec_codec, _torchrec_fused, _torchrec_scheme

__all__ = ["compress", "qcomm_codecs_registry"]

_POOLED = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
_SEQUENCE = CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
_REDUCE_SCATTER = CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER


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
    fused = _torchrec_fused.Fused(_torchrec_scheme.parse(codec, backward_codec))
    sharded = [module for module in _descendants(model) if isinstance(module, ShardedModule)]
    if not sharded:
        raise ValueError(
            "mxcomm: the model has no sharded embeddings; wrap it in DistributedModelParallel first"
        )
    _torchrec_fused.install()
    slots = [_POOLED, _SEQUENCE, _REDUCE_SCATTER] if row_wise else [_POOLED, _SEQUENCE]
    for module in sharded:
        # Towers build their exchanges from the registry at first use. Other models may share the old one.
        module._qcomm_codecs_registry = (module.qcomm_codecs_registry or {}) | {s.name: fused for s in slots}
        for owner in _descendants(module):
            _torchrec_fused.assign(owner, fused, row_wise)


def _descendants(module: nn.Module) -> Iterator[nn.Module]:
    """Is `modules()`, from which sharded modules hide their parts."""
    yield module
    for child in (*module._modules.values(), *vars(module).get("_output_dists", ())):
        if child is not None:
            yield from _descendants(child)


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
    scheme = _torchrec_scheme.parse(codec, backward_codec)
    registry: dict[str, QuantizedCommCodecs] = {}
    if comm_ops is None:
        comm_ops = [_POOLED, _SEQUENCE]
        if isinstance(codec, QCommsConfig):
            registry = get_qcomm_codecs_registry(codec, [_REDUCE_SCATTER]) or {}
    for slot in map(CommOp, comm_ops):
        if slot is _REDUCE_SCATTER:
            raise ValueError(_torchrec_codec.ADDS_BYTES)
        name = "torchrec_codec.pooled" if slot is _POOLED else "torchrec_codec.sequence"
        registry[slot.name] = QuantizedCommCodecs(
            _torchrec_codec.Codec(f"{name}.forward", scheme.forward, scheme, scheme.output_dtype),
            _torchrec_codec.Codec(f"{name}.backward", scheme.backward, scheme, None),
        )
    return registry
