"""Streams, tracing and autograd."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

# The compiler imports this, and its default arguments then hold the default group for good. gloo's threads
# would outlive destroy_process_group, and could abort the exit. So it is imported before there is a group.
import torch.distributed.nn.functional
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def not_compiled(function: F) -> F:
    """Keeps the compiler out of a function and of all that it calls, as `torch.compiler.disable` does.

    It marks the function and does not wrap it, so a call costs no more and the compiler is not imported.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function).update(
        _torchdynamo_disable=True, _torchdynamo_disable_msg="mxcomm makes this call eagerly"
    )
    return function


def raw_stream(tensor: Tensor) -> int:
    """Returns the current stream of a tensor's device, as the driver knows it."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def raw_stream_getter(device: torch.device) -> Callable[[], int]:
    """Returns `raw_stream` for one device, in a form that costs less at each call."""
    if device.type != "cuda":
        return itertools.repeat(0).__next__
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def synchronize(tensor: Tensor) -> None:
    """Waits for the current stream of a tensor's device."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def assert_on_device(flag: Tensor, message: str) -> None:
    torch._assert_async(flag, message)


def is_traced(tensor: Tensor) -> bool:
    """Says whether a call must go through the dispatcher, which costs as much as the rest of it."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def arrived(tensor: Tensor) -> Tensor:
    """Returns the memory behind a functional collective's result, once that is there; else the tensor."""
    if type(tensor) is Tensor:
        return tensor
    functional = sys.modules.get("torch.distributed._functional_collectives")
    if functional is not None and isinstance(tensor, functional.AsyncCollectiveTensor):
        return tensor.trigger_wait()  # type: ignore[no-any-return]
    return tensor


def is_parameter(tensor: Tensor) -> bool:
    """Is also true of a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


is_profiled: Callable[[], bool] = torch._C._autograd._profiler_enabled


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_be_recomputed() -> bool:
    """Is true in both runs of a checkpointed forward pass, and in few other places."""
    # The reentrant form runs it inside an autograd function, and the other under hooks.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return _in_function() or hooks is not None or in_backward()


def is_training() -> bool:
    """Is false under `no_grad`, unless that is autograd's own doing."""
    return torch.is_grad_enabled() or in_backward() or _in_function()


def _in_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
