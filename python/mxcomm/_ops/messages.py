"""Makes a send or a receive that was meant for PyTorch, with a codec."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import pytorch, tap
from .._compat.request import Request
from .._native import tensors
from .._native.codec import Coder, describe
from .._observe import samples

# On gloo, an end that expects plain values then times out, instead of taking encoded bytes for them.
_ENCODED_TAG = 0x6C000000

_coder = functools.lru_cache(maxsize=1024)(Coder)


def load_kernels(codecs: Iterable[str], device: torch.device) -> None:
    """Runs once all that a send runs on a GPU.

    Loading a kernel waits for those that are running. Behind a pending receive, that could be for ever.
    """
    for dtype in tensors.DTYPES:
        values = torch.zeros(1 << 16, dtype=dtype, device=device)
        samples.Values().keep(values, 0)
        for codec in codecs:
            coder, stream = _coder(codec, (len(values),), dtype, device), pytorch.raw_stream(values)
            coder.decode(coder.encode(values, 0, stream), stream)


def encoded_size(request: Request, codec: str) -> int:
    return describe(codec).size(1, request.first.numel())


def send(request: Request, codec: str, step: int) -> dist.Work | None:
    tensor = request.first
    coder = _coder(codec, (tensor.numel(),), tensor.dtype, tensor.device)
    data = coder.encode(tensor, step, pytorch.raw_stream(tensor))
    work = request.stock(tensors=[data], tag=request.tag ^ _ENCODED_TAG)
    # Until its batch starts, nothing else keeps the allocator from reusing the bytes.
    return tap.follow(work, functools.partial(_keep, data)) if tap.in_batch() else work


def receive(request: Request, codec: str) -> dist.Work | None:
    """Decodes once the call has been waited for. The sender's tensor may have another shape."""
    tensor = request.first
    coder = _coder(codec, (tensor.numel(),), tensor.dtype, tensor.device)
    data = torch.empty(encoded_size(request, codec), dtype=torch.uint8, device=tensor.device)

    def decode() -> None:
        if tensors.is_packed(tensor):
            coder.decode(_keep(data), pytorch.raw_stream(tensor), tensor)
        else:
            tensor.data.copy_(coder.decode(_keep(data), pytorch.raw_stream(tensor)).view(tensor.shape))

    if tensors.is_packed(tensor):
        tensors.address(tensor)  # Freed memory is refused.
    return tap.follow(request.stock(tensors=[data], tag=request.tag ^ _ENCODED_TAG), decode, tensor)


def _keep(data: Tensor) -> Any:
    if data.is_cuda:
        data.record_stream(torch.cuda.current_stream(data.device))
    return data
