"""Which calls are left to PyTorch, or travel in their own type."""

import contextlib
import warnings

import torch
from torch import Tensor

from .._native import tensors
from .._policy import names, settings

unobservable = contextlib.suppress(TypeError, ValueError)
"""Guards the statistics of a call that is left to PyTorch, whose verdict on its arguments is what counts."""


def is_encodable(tensor: Tensor, codec: str) -> bool:
    """Says whether the kernels read a tensor's type, and warns if the caller will have expected that."""
    if tensor.dtype in tensors.DTYPES:
        return not tensor.is_sparse
    wide = tensor.is_complex() or tensor.dtype is torch.float64
    if names.spelling(codec) != "none" and wide and settings.current().enabled:
        warnings.warn(
            f"mxcomm sends {tensor.dtype} uncompressed: cast the tensor, or pass codec='none'", stacklevel=6
        )
    return False
