"""Encodes and decodes whole tensors, directly or as custom ops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._native import Piece


def encode(tensor: Tensor, codec: str = "mx4:8", *, step: int = 0) -> Tensor:
    """Encodes a float32, bfloat16 or float16 tensor to a flat uint8 tensor on the same device.

    Groups run along the last dimension, and each row is filled with zeros to whole groups.

    Args:
        step: varies the draws of a seeded stochastic codec.
    """
    if _traced(tensor):
        return torch.ops.mxcomm.encode(tensor, codec, step)  # type: ignore[no-any-return]
    return _encode(tensor, codec, step)


def decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Decodes what `encode` made of a tensor of this shape."""
    if _traced(data):
        return torch.ops.mxcomm.decode(data, codec, shape, dtype)  # type: ignore[no-any-return]
    return _decode(data, codec, shape, dtype)


def _traced(tensor: Tensor) -> bool:
    """Says whether a call must go through the dispatcher, which costs as much as the rest of it."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _matrix(shape: Sequence[int]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def _encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    rows, cols = _matrix(tensor.shape)
    return _native.encode_pieces(codec, _native.packed(tensor), [Piece(0, rows, cols, cols)], step=step)


def _decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    rows, cols = _matrix(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"mxcomm: the shape {list(shape)} has a negative size")
    if data.numel() != (size := _native.encoded_size(codec, rows, cols)):
        raise ValueError(f"mxcomm: the shape {list(shape)} takes {size} bytes as {codec}, not {data.numel()}")
    out = data.new_empty(shape, dtype=dtype)
    _native.decode_pieces(codec, out, _native.packed(data), [Piece(0, rows, cols, cols)])
    return out


_encode_op = torch.library.custom_op("mxcomm::encode", _encode, mutates_args=())
_decode_op = torch.library.custom_op("mxcomm::decode", _decode, mutates_args=())


@_encode_op.register_fake
def _fake_encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    return tensor.new_empty(_native.encoded_size(codec, *_matrix(tensor.shape)), dtype=torch.uint8)


@_decode_op.register_fake
def _fake_decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data.new_empty(shape, dtype=dtype)
