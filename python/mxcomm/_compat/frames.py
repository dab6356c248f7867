"""What is running, by the frames on the stack. A script's names count only where the user has given them."""

import enum
import sys
from collections.abc import Container
from types import CodeType, FrameType

from torch import nn

from . import pytorch


class Origin(enum.Enum):
    OUTSIDE = enum.auto()
    PASS = enum.auto()  # a module's forward, a checkpointed function, or autograd
    NORM = enum.auto()
    CHECKPOINT = enum.auto()
    PIPELINE = enum.auto()
    EMBEDDINGS = enum.auto()
    TORCHREC = enum.auto()


_PACKAGES = {
    "torch.nn.utils.clip_grad": Origin.NORM,
    "torch.optim": Origin.NORM,
    "torch.distributed.checkpoint": Origin.CHECKPOINT,
    "torch.distributed._state_dict_utils": Origin.CHECKPOINT,
    "torch.distributed.pipelining": Origin.PIPELINE,
    "torch.utils.checkpoint": Origin.PASS,
    "torchrec.distributed.comm_ops": Origin.EMBEDDINGS,
    "torchrec": Origin.TORCHREC,
}
_MODULE_CALL, _BACKWARD = (
    ("torch.nn.modules.module", "_call_impl"),
    ("torch.autograd.graph", "_engine_run_backward"),
)
_FUNCTIONS = {
    _MODULE_CALL: Origin.PASS,
    _BACKWARD: Origin.PASS,
    ("torch.nn.modules.module", "state_dict"): Origin.CHECKPOINT,
    ("torch.distributed.tensor._api", "full_tensor"): Origin.CHECKPOINT,
}
_API = "torch.distributed.distributed_c10d"
# These stand between a caller and the tap.
_PLUMBING = frozenset(
    [
        __name__.replace("frames", "tap"),
        _API,
        "torch._compile",
        "torch._dynamo.eval_frame",
        "torch.distributed.c10d_logger",
        "typing_extensions",
        "warnings",
        "_py_warnings",
    ]
)
_WRAPPERS = (
    "torch.",
    "contextlib.",
    "deepspeed.comm.",
    "deepspeed.utils.nvtx.",
    "accelerate.utils.operations.",
)
_NAMELESS = "<lambda>", "<listcomp>", "<genexpr>", "<dictcomp>"
_MOST_KNOWN = 1 << 14
_known: dict[CodeType, Origin | None] = {}


def caller() -> tuple[str, bool]:
    """Names the module that made the tap's call, and says whether it used torch.distributed's functions.

    The name is "" for autograd's C++.
    """
    frame: FrameType | None = sys._getframe(1)
    through_api = False
    while frame is not None and (module := frame.f_globals.get("__name__", "")) in _PLUMBING:
        through_api, frame = through_api or module == _API, frame.f_back
    return "" if frame is None or (module, frame.f_code.co_name) == _BACKWARD else str(module), through_api


def origin() -> Origin:
    """Returns the innermost part that is known: an optimizer's closure holds whole passes."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (code := frame.f_code) not in _known:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[code] = _classify(frame.f_globals.get("__name__", ""), code.co_name)
        if found := _known.get(code):
            return found
        frame = frame.f_back
    return Origin.PASS if pytorch.in_backward() else Origin.OUTSIDE


def _classify(module: str, function: str) -> Origin | None:
    inside = (found for package, found in _PACKAGES.items() if f"{module}.".startswith(f"{package}."))
    return _FUNCTIONS.get((module, function)) or next(inside, None)


def is_under(functions: Container[tuple[str, str]]) -> bool:
    """Says whether the innermost module has called one of these, each a module's name and a function's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (function := (frame.f_globals.get("__name__", ""), frame.f_code.co_name)) == _MODULE_CALL:
            return False
        if function in functions:
            return True
        frame = frame.f_back
    return False


def innermost_of(functions: Container[str]) -> str:
    """Returns the name of the innermost running function that is among these, or "". A method has two."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        for name in getattr(code, "co_qualname", ""), code.co_name:  # Python 3.10 lacks the first.
            if name in functions and not _is_ours(frame):
                return name
        frame = frame.f_back
    return ""


def scripts_function() -> str:
    """Names the innermost running function that is not PyTorch's, and no mere wrapper of its calls."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, name = f"{frame.f_globals.get('__name__')}.", frame.f_code.co_name
        if not (_is_ours(frame) or module.startswith(_WRAPPERS) or name in _NAMELESS):
            return name
        frame = frame.f_back
    return ""


def _is_ours(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return module in _PLUMBING or f"{module}.".startswith("mxcomm.")


def running_model() -> nn.Module | None:
    """Returns the outermost module whose forward is running on this thread."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    return None if outermost is None else outermost.f_locals["self"]
