"""Calls the C interface's kernels on pieces of a GPU tensor, for the benchmarks."""

import itertools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mxcomm._native import tensors
from mxcomm._native.codec import JOB, describe
from mxcomm._native.library import check, library
from mxcomm._native.tensors import Piece


def _call(
    function: Callable[..., int],
    codec: str,
    values: Tensor,
    data: Tensor,
    pieces: Sequence[Piece],
    factor: float = 1,
    terms: int = 1,
) -> None:
    buffers = values.data_ptr(), values.numel(), data.data_ptr(), data.numel()
    place = (
        torch.cuda.current_stream().cuda_stream,
        tensors.DTYPES[values.dtype],
        *tensors.locate(values.device),
    )
    table = struct.pack(f"{4 * len(pieces)}q", *itertools.chain(*pieces))
    check(function(codec.encode(), JOB.pack(*buffers, *place, 0, 0, 0, terms, factor, 0), table, len(pieces)))


def encode_pieces(codec: str, src: Tensor, pieces: Sequence[Piece], out: Tensor | None = None) -> Tensor:
    if out is None:
        out = src.new_empty(sum(describe(codec).size(p.rows, p.cols) for p in pieces), dtype=torch.uint8)
    _call(library().mxcomm_encode, codec, src, out, pieces)
    return out


def decode_pieces(
    codec: str, dst: Tensor, data: Tensor, pieces: Sequence[Piece], factor: float = 1, terms: int = 1
) -> None:
    _call(library().mxcomm_decode, codec, dst, data, pieces, factor, terms)
