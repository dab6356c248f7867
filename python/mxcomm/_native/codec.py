"""The library's codecs."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import tensors
from .library import check, library, take_text

JOB = struct.Struct("PqPqPiiifPQqfi")  # mxcomm_job


class Format(NamedTuple):
    """What the library says of a codec."""

    name: str  # canonical
    group: int  # values in a group, or 0 where a group is a whole row
    unit: int  # bytes of a group, or of one value in a whole row
    extra: int  # bytes of a whole row's scale, or of each group's where a row may end in shorter ones

    def size(self, rows: int, cols: int) -> int:
        """Returns a piece's encoded bytes. The sizes may be symbolic."""
        if self.group and self.extra:  # As Go's format.RotatedGroups cuts a row.
            part = self.group // 8
            eighths = (cols + part - 1) // part
            eighths = eighths + eighths % 8 // 7
            groups = eighths // 8 + eighths // 4 % 2 + eighths // 2 % 2 + eighths % 2
            return rows * (eighths * ((self.unit - self.extra) // 8) + groups * self.extra)
        if self.group:
            return rows * ((cols + self.group - 1) // self.group) * self.unit
        return rows * (cols * self.unit + self.extra * torch.sym_min(cols, 1))  # type: ignore[no-any-return]


def c_name(codec: str) -> bytes:
    if not isinstance(codec, str):
        raise TypeError(f"mxcomm: a codec is a name such as 'mx4:8', not {codec!r}")
    if "\0" in codec:
        raise ValueError(f"mxcomm: unknown codec {codec!r}")
    return codec.encode()


@functools.lru_cache(maxsize=1024)
def describe(codec: str) -> Format:
    name, group = ctypes.c_void_p(), ctypes.c_int64()
    check(library().mxcomm_describe(c_name(codec), ctypes.byref(name), ctypes.byref(group)), ValueError)

    def row_bytes(cols: int) -> int:
        size = ctypes.c_int64()
        check(library().mxcomm_size(codec.encode(), 1, cols, ctypes.byref(size)))
        return size.value

    unit = row_bytes(group.value) if group.value else row_bytes(2) - row_bytes(1)
    extra = row_bytes(1) - unit
    if extra < 0:
        extra = 2 * row_bytes(group.value // 2) - unit
    return Format(take_text(name), group.value, unit, extra)


def kernel(device: torch.device | str | int = "cpu") -> str:
    """Names the kernel that serves a device, such as "avx512" or "cuda sm_90"."""
    name = ctypes.c_void_p()
    check(library().mxcomm_kernel(*tensors.locate(torch.empty(0, device=device).device), ctypes.byref(name)))
    return take_text(name)


class Coder:
    """Encodes and decodes whole tensors of one shape, type and device, with little to do at each call."""

    def __init__(self, codec: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if min(shape, default=0) < 0:
            raise ValueError(f"mxcomm: the shape {list(shape)} has a negative size")
        rows, cols = tensors.matrix(shape)
        self._size, self._length = describe(codec).size(rows, cols), rows * cols
        self._codec, self._shape, self._dtype, self._device = codec.encode(), shape, dtype, device
        self._piece = struct.pack("4q", 0, rows, cols, cols)
        self._code, (self._platform, self._index) = tensors.dtype_code(dtype), tensors.locate(device)

    def encode(self, src: Tensor, step: int, stream: int) -> Tensor:
        src = tensors.packed(src)
        data = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        self._call(library().mxcomm_encode, tensors.address(src), data.data_ptr(), step, stream)
        return data

    def decode(self, data: Tensor, stream: int, dst: Tensor | None = None) -> Tensor:
        """Fills `dst`, which is packed, or a new tensor."""
        data = tensors.packed(data)
        if data.dtype is not torch.uint8:
            raise TypeError(f"mxcomm: encoded data is uint8, not {data.dtype}")
        if data.numel() != self._size:
            raise ValueError(
                f"mxcomm: the shape {list(self._shape)} takes {self._size} bytes "
                f"as {self._codec.decode()}, not {data.numel()}"
            )
        if dst is None:
            dst = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        self._call(library().mxcomm_decode, dst.data_ptr(), tensors.address(data), 0, stream)
        return dst

    def _call(
        self, function: Callable[..., int | None], values: int, data: int, step: int, stream: int
    ) -> None:
        platform, index = self._platform, self._index
        if not platform:
            tensors.follow_threads()
        job = JOB.pack(
            values, self._length, data, self._size, stream, self._code, platform, index, 0, 0, step, 0, 0, 0
        )
        check(function(self._codec, job, self._piece, 1))
