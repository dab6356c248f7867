"""Loads the shared library."""

import array
import contextlib
import ctypes
import os
from pathlib import Path
from typing import Any, ClassVar

_ABI_VERSION = 1
PATH = Path(__file__).parents[1] / "libmxcomm.so"

Ask = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)  # mxcomm_ask

_library: ctypes.CDLL | None = None
_forked = False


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
        _library = _load(PATH)
    return _library


def is_loaded() -> bool:
    return _library is not None


def _load(path: Path) -> ctypes.CDLL:
    rebuild = f"run `pip install .`, or `go build -buildmode=c-shared -o {path} ./cmd/libmxcomm`"
    if not path.exists():
        raise RuntimeError(f"mxcomm's library is not built: {rebuild}")
    lib = ctypes.CDLL(str(path))
    text, pointer, handle = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint64
    i32, i64 = ctypes.c_int32, ctypes.c_int64
    signatures: dict[str, list[Any]] = {  # The result comes first.
        "mxcomm_free": [None, pointer],
        "mxcomm_describe": [pointer, text, pointer, pointer],
        "mxcomm_size": [pointer, text, i64, i64, pointer],
        "mxcomm_kernel": [pointer, i32, i32, pointer],
        "mxcomm_encode": [pointer, text, text, text, i64],
        "mxcomm_decode": [pointer, text, text, text, i64],
        "mxcomm_plan": [pointer, text, text, i64, text, i64, pointer, i64],
        "mxcomm_step": [pointer, handle, i64, text],
        "mxcomm_account": [pointer, handle, i32, pointer],
        "mxcomm_fixed": [pointer, text, pointer],
        "mxcomm_check_name": [pointer, text],
        "mxcomm_resolver": [handle, text],
        "mxcomm_resolve": [pointer, handle, text, i32, i32, i32, i32, Ask, pointer],
        "mxcomm_domains": [pointer, text, i32, i32, i32, Ask, pointer, pointer],
        "mxcomm_label": [pointer, text, i32, i32, Ask, pointer],
        "mxcomm_gpu_peers": [pointer, handle, i32, i32, i32, i32, ctypes.c_double, Ask, pointer],
        "mxcomm_gpu_peers_run": [pointer, handle, handle, handle, text, ctypes.c_double, Ask],
        "mxcomm_gpu_peers_greet": [pointer, handle, handle],
        "mxcomm_gpu_peers_check": [pointer, handle, i32],
        "mxcomm_shared": [pointer, text, i32, i32, i32, i32, Ask, pointer, pointer],
        "mxcomm_shared_do": [pointer, handle, handle, i32, i64, text, pointer],
        "mxcomm_shared_hang_up": [None, handle],
        "mxcomm_budget": [pointer, i64, i64, pointer],
        "mxcomm_budget_used": [i64, handle, i32],
        "mxcomm_bases": [pointer, handle, i32, i32, i32, pointer, pointer],
        "mxcomm_bases_lend": [pointer, handle, handle, handle, pointer, i64, Ask],
        "mxcomm_bases_sent": [None, handle, pointer],
        "mxcomm_delta_length": [pointer, pointer, pointer, i64, i32, pointer],
        "mxcomm_release": [None, pointer, i64],
        "mxcomm_threads": [None, i32],
    }
    if lib.mxcomm_abi_version() != _ABI_VERSION or not all(hasattr(lib, name) for name in signatures):
        raise RuntimeError(f"{path} is from another version of mxcomm: {rebuild}")
    for name, (result, *arguments) in signatures.items():
        function = getattr(lib, name)
        function.argtypes, function.restype = arguments, result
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


class Handle:
    """Something that the library keeps for as long as this object lives."""

    handle = 0
    batch = 16
    """How many must be dead before the library is told."""

    _dead: ClassVar[list[int]] = []

    def __del__(self) -> None:
        # A call into the library costs as much as releasing dozens. A finalizer can run inside this one.
        dead = self._dead
        if self.handle:
            dead.append(self.handle)
        if len(dead) >= self.batch and _library is not None:
            handles = array.array("Q")
            with contextlib.suppress(IndexError):
                while True:
                    handles.append(dead.pop())
            _library.mxcomm_release(*handles.buffer_info())
