"""What a collective is for, as the functions that led to it show."""

import enum
import functools
import re
import sys
from types import CodeType, FrameType

from . import pytorch


class Origin(enum.Flag):
    NONE = 0
    PASS = enum.auto()  # a module's forward, or autograd
    LOSS = enum.auto()
    NORM = enum.auto()
    CHECKPOINT = enum.auto()
    DTENSOR = enum.auto()
    PIPELINE = enum.auto()
    EMBEDDINGS = enum.auto()
    TORCHREC = enum.auto()


_MODULES = {
    "torch.distributed.tensor.parallel.loss": Origin.LOSS,
    "torch.nn.modules.loss": Origin.LOSS,
    "torch.nn.utils.clip_grad": Origin.NORM,
    "torch.optim": Origin.NORM,
    "torch.distributed.checkpoint": Origin.CHECKPOINT,
    "torch.distributed._state_dict_utils": Origin.CHECKPOINT,
    "torch.distributed.tensor": Origin.DTENSOR,
    "torch.distributed.pipelining": Origin.PIPELINE,
    "torchrec.distributed.comm_ops": Origin.EMBEDDINGS,
    "torchrec": Origin.TORCHREC,
}
_FUNCTIONS = {
    re.compile("loss|cross_?entropy", re.IGNORECASE): Origin.LOSS,
    re.compile("grad_?norm|clip_grad", re.IGNORECASE): Origin.NORM,
    re.compile("full_tensor|state_dict|(save|load)_?(checkpoint|model)", re.IGNORECASE): Origin.CHECKPOINT,
}
_PASSES = {("torch.nn.modules.module", "_call_impl"), ("torch.autograd.graph", "_engine_run_backward")}
# These stand between a caller and the dispatcher.
_PLUMBING = frozenset(
    [
        "torch._compile",
        "torch._dynamo.eval_frame",
        "torch.distributed.c10d_logger",
        "torch.distributed.distributed_c10d",
        "typing_extensions",
        "warnings",
        "_py_warnings",
    ]
)


def caller() -> str:
    """Names the module that called torch.distributed, for a kernel. It is "" for autograd's C++."""
    frame = sys._getframe(1).f_back
    while frame is not None and (module := frame.f_globals.get("__name__", "")) in _PLUMBING:
        frame = frame.f_back
    return "" if frame is None or (module, frame.f_code.co_name) in _PASSES else str(module)


def origin() -> Origin:
    """Looks no further than the innermost pass: a trainer's `compute_loss` holds the whole model."""
    found = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not found & Origin.PASS.value:
        found |= _marks(frame.f_code, frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return Origin(found) | (Origin.PASS if pytorch.in_backward() else Origin.NONE)


@functools.lru_cache(maxsize=4096)
def _marks(code: CodeType, module: str) -> int:
    if (module, code.co_name) in _PASSES:
        return Origin.PASS.value
    marks, name = Origin.NONE, getattr(code, "co_qualname", code.co_name)
    for package, mark in _MODULES.items():
        if f"{module}.".startswith(f"{package}."):
            marks |= mark
    for pattern, mark in _FUNCTIONS.items():
        if pattern.search(name):
            marks |= mark
    return marks.value


def is_from_pipeline(caller: str) -> bool:
    return caller.startswith("torch.distributed.pipelining.")
