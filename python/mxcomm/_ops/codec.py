"""Encodes and decodes whole tensors, directly or as custom ops."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import pytorch
from .._native import tensors
from .._native.codec import Coder, describe


def encode(tensor: Tensor, codec: str = "mx4:8", *, step: int = 0) -> Tensor:
    """Encodes a float32, bfloat16 or float16 tensor to a flat uint8 tensor on the same device.

    Groups run along the last dimension, and each row is filled with zeros to whole groups.

    Args:
        step: varies the draws of a seeded stochastic codec.
    """
    if pytorch.is_traced(tensor):
        return torch.ops.mxcomm.encode(tensor, codec, step)  # type: ignore[no-any-return]
    return _encode(tensor, codec, step)


def decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Decodes what `encode` made of a tensor of this shape."""
    if pytorch.is_traced(data):
        return torch.ops.mxcomm.decode(data, codec, shape, dtype)  # type: ignore[no-any-return]
    return _decode(data, codec, shape, dtype)


_coder = functools.lru_cache(maxsize=1024)(Coder)


def _encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    return _coder(codec, tensor.shape, tensor.dtype, tensor.device).encode(
        tensor, step, pytorch.raw_stream(tensor)
    )


def _decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _coder(codec, tuple(shape), dtype, data.device).decode(data, pytorch.raw_stream(data))


_encode_op = torch.library.custom_op("mxcomm::encode", _encode, mutates_args=())
_decode_op = torch.library.custom_op("mxcomm::decode", _decode, mutates_args=())


@_encode_op.register_fake
def _fake_encode(tensor: Tensor, codec: str, step: int) -> Tensor:
    return tensor.new_empty(describe(codec).size(*tensors.matrix(tensor.shape)), dtype=torch.uint8)


@_decode_op.register_fake
def _fake_decode(data: Tensor, codec: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data.new_empty(shape, dtype=dtype)
