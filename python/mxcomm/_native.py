"""Checks tensors and passes their pointers to the shared library."""

import ctypes
import functools
import itertools
import math
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ABI_VERSION = 1
_JOB = struct.Struct("PqPqPiiifPQqfi")  # mxcomm_job
_GPU_PLATFORM = 2 if torch.version.hip else 1
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_library: ctypes.CDLL | None = None
_forked = False


class Piece(NamedTuple):
    """Rows of a flattened tensor, counted in values."""

    offset: int
    rows: int
    cols: int
    stride: int


class Format(NamedTuple):
    """What the library says of a codec."""

    name: str  # canonical
    group: int  # values in a group, or 0 where a group is a whole row
    unit: int  # bytes of a group, or of one value in a whole row
    extra: int  # further bytes of a whole row

    def size(self, rows: int, cols: int) -> int:
        """Returns a piece's encoded bytes. The sizes may be symbolic."""
        if self.group:
            return rows * ((cols + self.group - 1) // self.group) * self.unit
        return rows * (cols * self.unit + self.extra * torch.sym_min(cols, 1))  # type: ignore[no-any-return]


def _after_fork() -> None:
    global _forked, _library
    _forked = _forked or _library is not None
    _library = None


os.register_at_fork(after_in_child=_after_fork)


def library() -> ctypes.CDLL:
    """Loads the library at first use, so that a child forked before then can load its own."""
    global _library
    if _library is None:
        if _forked:
            raise RuntimeError(
                "mxcomm cannot run in a process that was forked after its parent first used mxcomm; "
                "start the process with 'spawn' or 'forkserver'"
            )
        _library = _load(Path(__file__).with_name("libmxcomm.so"))
    return _library


def _load(path: Path) -> ctypes.CDLL:
    rebuild = f"run `pip install .`, or `go build -buildmode=c-shared -o {path} ./cmd/libmxcomm`"
    if not path.exists():
        raise RuntimeError(f"mxcomm's library is not built: {rebuild}")
    lib = ctypes.CDLL(str(path))
    if (version := lib.mxcomm_abi_version()) != _ABI_VERSION:
        raise RuntimeError(f"{path} has ABI version {version}, not {_ABI_VERSION}: {rebuild}")
    text, pointer, i32, i64 = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "mxcomm_describe": [text, pointer, pointer],
        "mxcomm_size": [text, i64, i64, pointer],
        "mxcomm_kernel": [i32, i32, pointer],
        "mxcomm_encode": [text, text, text, i64],
        "mxcomm_decode": [text, text, text, i64],
    }
    for name, arguments in signatures.items():
        function = getattr(lib, name)
        function.argtypes, function.restype = arguments, pointer
    lib.mxcomm_free.argtypes, lib.mxcomm_free.restype = [pointer], None
    return lib


def take_text(pointer: int | ctypes.c_void_p) -> str:
    """Reads and releases a string that the library returned."""
    text = ctypes.string_at(pointer).decode(errors="replace")
    library().mxcomm_free(pointer)
    return text


def check(message: int | None, kind: type[Exception] = RuntimeError) -> None:
    """Raises the error that a call of the library returned, if any."""
    if message:
        raise kind(f"mxcomm: {take_text(message)}")


@functools.lru_cache(maxsize=1024)
def describe(codec: str) -> Format:
    if not isinstance(codec, str):
        raise TypeError(f"mxcomm: a codec is a name such as 'mx4:8', not {codec!r}")
    if "\0" in codec:
        raise ValueError(f"mxcomm: unknown codec {codec!r}")
    name, group = ctypes.c_void_p(), ctypes.c_int64()
    check(library().mxcomm_describe(codec.encode(), ctypes.byref(name), ctypes.byref(group)), ValueError)

    def row_bytes(cols: int) -> int:
        size = ctypes.c_int64()
        check(library().mxcomm_size(codec.encode(), 1, cols, ctypes.byref(size)))
        return size.value

    unit = row_bytes(1) if group.value else row_bytes(2) - row_bytes(1)
    return Format(take_text(name), group.value, unit, row_bytes(1) - unit)


def canonical(codec: str) -> str:
    return describe(codec).name


def encoded_size(codec: str, rows: int, cols: int) -> int:
    return describe(codec).size(rows, cols)


@functools.cache
def _locate(device: torch.device) -> tuple[int, int]:
    """Returns a tensor's device as the library's platform and index."""
    if device.type == "cpu":
        return 0, 0
    if device.type == "cuda":
        return _GPU_PLATFORM, device.index
    raise ValueError(f"mxcomm runs on CPU, CUDA and ROCm tensors, not on {device}")


def _dtype_code(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise TypeError(f"mxcomm encodes float32, bfloat16 and float16 tensors, not {dtype}")
    return DTYPES[dtype]


def kernel(device: torch.device | str | int = "cpu") -> str:
    """Names the kernel that serves a device, such as "avx512" or "cuda sm_90"."""
    name = ctypes.c_void_p()
    check(library().mxcomm_kernel(*_locate(torch.empty(0, device=device).device), ctypes.byref(name)))
    return take_text(name)


def check_values(tensor: Tensor) -> None:
    """Refuses a tensor that the kernels could not read or write, even if it were contiguous."""
    _dtype_code(tensor.dtype)
    check_memory(tensor)


def check_memory(tensor: Tensor) -> None:
    """Refuses a tensor with no plain memory behind all its values."""
    _locate(tensor.device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("mxcomm needs a dense tensor, not a sparse or nested one")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"mxcomm needs a plain tensor, not a {type(tensor).__name__}")


def address(tensor: Tensor) -> int:
    """Returns where a tensor's values start, if they all lie there in order."""
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError("mxcomm needs a contiguous tensor here")
    return _start(tensor)


def _start(tensor: Tensor) -> int:
    start, size, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    # FSDP and others free a tensor's storage and keep its shape.
    if size and not 0 <= start - storage.data_ptr() <= storage.nbytes() - size:
        raise ValueError("mxcomm was given a tensor whose storage has been freed or shrunk")
    return start


def _check_data(data: Tensor) -> None:
    if data.dtype is not torch.uint8:
        raise TypeError(f"mxcomm: encoded data is uint8, not {data.dtype}")


def _place(values: Tensor, data: Tensor) -> tuple[int, int, int, int, int, int, int, int]:
    """Returns the fields of mxcomm_job that encoding and decoding share."""
    check_values(values)
    _check_data(data)
    if data.device != values.device:
        raise ValueError(f"mxcomm: the values are on {values.device} and the encoded data on {data.device}")
    platform, index = _locate(values.device)
    stream = torch._C._cuda_getCurrentRawStream(index) if platform else 0
    dtype = DTYPES[values.dtype]
    return address(values), values.numel(), address(data), data.numel(), stream, dtype, platform, index


def _pack(pieces: Sequence[Piece]) -> bytes:
    return struct.pack(f"{4 * len(pieces)}q", *itertools.chain(*pieces))


def encode_pieces(
    codec: str,
    src: Tensor,
    pieces: Sequence[Piece],
    out: Tensor | None = None,
    *,
    step: int = 0,
    residual: Tensor | None = None,
    residual_factor: float = 1.0,
) -> Tensor:
    """Encodes pieces of a contiguous tensor back to back, on the current stream."""
    lib = library()
    if out is None:
        size = describe(codec).size
        out = src.new_empty(sum([size(piece.rows, piece.cols) for piece in pieces]), dtype=torch.uint8)
    errors = 0
    if residual is not None:
        if (residual.dtype, residual.device, residual.numel()) != (torch.float32, src.device, src.numel()):
            raise ValueError(f"mxcomm: the residual must hold {src.numel()} float32 values on {src.device}")
        errors = address(residual)
    job = _JOB.pack(*_place(src, out), residual_factor, errors, step, 0, 0, 0)
    check(lib.mxcomm_encode(codec.encode(), job, _pack(pieces), len(pieces)))
    return out


def decode_pieces(
    codec: str,
    dst: Tensor,
    data: Tensor,
    pieces: Sequence[Piece],
    *,
    factor: float = 1.0,
    add: bool = False,
    terms: int = 1,
) -> None:
    """Decodes into pieces of a contiguous tensor, on the current stream."""
    lib = library()
    job = _JOB.pack(*_place(dst, data), 0, 0, 0, terms, factor, add)
    check(lib.mxcomm_decode(codec.encode(), job, _pack(pieces), len(pieces)))


class Whole:
    """Encodes and decodes whole tensors of one shape, type and device, with little to do at each call."""

    def __init__(self, codec: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        if min(shape, default=0) < 0:
            raise ValueError(f"mxcomm: the shape {list(shape)} has a negative size")
        rows, cols = matrix(shape)
        self._size, self._length = encoded_size(codec, rows, cols), rows * cols
        self._codec, self._shape, self._dtype, self._device = codec.encode(), shape, dtype, device
        self._piece = _pack([Piece(0, rows, cols, cols)])
        self._code, (self._platform, self._index) = _dtype_code(dtype), _locate(device)

    def encode(self, src: Tensor, step: int) -> Tensor:
        src = packed(src)
        data = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        self._call(library().mxcomm_encode, _start(src), data.data_ptr(), step)
        return data

    def decode(self, data: Tensor) -> Tensor:
        data = packed(data)
        _check_data(data)
        if data.numel() != self._size:
            raise ValueError(
                f"mxcomm: the shape {list(self._shape)} takes {self._size} bytes "
                f"as {self._codec.decode()}, not {data.numel()}"
            )
        dst = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        self._call(library().mxcomm_decode, dst.data_ptr(), _start(data), 0)
        return dst

    def _call(self, function: Callable[..., int | None], values: int, data: int, step: int) -> None:
        platform, index = self._platform, self._index
        stream = torch._C._cuda_getCurrentRawStream(index) if platform else 0
        job = _JOB.pack(
            values, self._length, data, self._size, stream, self._code, platform, index, 0, 0, step, 0, 0, 0
        )
        check(function(self._codec, job, self._piece, 1))


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the rows and columns of a tensor, whose groups run along its last dimension."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) else (1, 1)


def view(tensor: Tensor, piece: Piece) -> Tensor:
    """Returns a piece of a contiguous tensor as a matrix that shares its memory."""
    offset = int(tensor.storage_offset()) + piece.offset
    return tensor.as_strided((piece.rows, piece.cols), (piece.stride, 1), offset)


def packed(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if its values do not lie in memory in order."""
    if tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    check_memory(tensor)
    return tensor.resolve_neg().contiguous()
