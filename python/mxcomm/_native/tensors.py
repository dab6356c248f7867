"""Checks tensors before their pointers go to the shared library."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .library import library

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_GPU_PLATFORM = 2 if torch.version.hip else 1

_threads = 0


class Piece(NamedTuple):
    """Rows of a flattened tensor, counted in values."""

    offset: int
    rows: int
    cols: int
    stride: int


@functools.cache
def locate(device: torch.device) -> tuple[int, int]:
    """Returns a tensor's device as the library's platform and index."""
    if device.type == "cpu":
        return 0, 0
    if device.type == "cuda":
        return _GPU_PLATFORM, device.index
    raise ValueError(f"mxcomm runs on CPU, CUDA and ROCm tensors, not on {device}")


def follow_threads() -> None:
    """Gives the CPU kernels as many threads as PyTorch has."""
    global _threads
    if (threads := torch.get_num_threads()) != _threads:
        library().mxcomm_threads(_threads := threads)


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise TypeError(f"mxcomm encodes float32, bfloat16 and float16 tensors, not {dtype}")
    return DTYPES[dtype]


def check_memory(tensor: Tensor) -> None:
    """Refuses a tensor with no plain memory behind all its values."""
    if not (tensor.is_cuda or tensor.is_cpu):
        locate(tensor.device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("mxcomm needs a dense tensor, not a sparse or nested one")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"mxcomm needs a plain tensor, not a {type(tensor).__name__}")


def is_packed(tensor: Tensor) -> bool:
    """Says whether a dense tensor's values lie in memory in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def packed(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if its values do not lie in memory in order."""
    if tensor.layout is torch.strided and is_packed(tensor):
        return tensor
    check_memory(tensor)
    return tensor.detach().resolve_neg().resolve_conj().contiguous()


def address(tensor: Tensor) -> int:
    """Returns where a packed tensor's values start."""
    start, size, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    # FSDP and others free a tensor's storage and keep its shape.
    if size and not 0 <= start - storage.data_ptr() <= storage.nbytes() - size:
        raise ValueError("mxcomm was given a tensor whose storage has been freed or shrunk")
    return start


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the rows and columns of a tensor, whose groups run along its last dimension."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def view(tensor: Tensor, piece: Piece) -> Tensor:
    """Returns a piece of a packed tensor as a matrix that shares its memory."""
    offset = int(tensor.storage_offset()) + piece.offset
    return tensor.as_strided((piece.rows, piece.cols), (piece.stride, 1), offset)
