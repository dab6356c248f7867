"""Encodes and decodes whole tensors, directly or as custom ops."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native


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


_whole = functools.lru_cache(maxsize=1024)(_native.Whole)


def _encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    return _whole(codec, tensor.shape, tensor.dtype, tensor.device).encode(tensor, step)


def _decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _whole(codec, tuple(shape), dtype, data.device).decode(data)


_encode_op = torch.library.custom_op("mxcomm::encode", _encode, mutates_args=())
_decode_op = torch.library.custom_op("mxcomm::decode", _decode, mutates_args=())


@_encode_op.register_fake
def _fake_encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    return tensor.new_empty(_native.encoded_size(codec, *_native.matrix(tensor.shape)), dtype=torch.uint8)


@_decode_op.register_fake
def _fake_decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data.new_empty(shape, dtype=dtype)
