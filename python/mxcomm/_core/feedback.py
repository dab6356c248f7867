"""Error feedback's state, and its checkpoints."""

import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import checkpoint
from .._policy import exact
from .call import Residual

_VERSION = 1
_FIELDS = frozenset(["version", "rank", "world_size", "residuals", "scales"])


class Segment(NamedTuple):
    """A named run of values, such as one parameter's gradient in a bucket."""

    name: str
    values: int


class Scaler(Protocol):
    def get_scale(self) -> float: ...


@dataclasses.dataclass(eq=False)
class _Block:
    """The residuals of one call's segments, laid out like its source."""

    values: Tensor
    scale: float
    """The loss scale that the values are in."""
    layout: tuple[tuple[Segment, ...], int] | None = None
    """The segments and rows that it can serve as it is."""


class ErrorFeedback:
    """What rounding has left out of one rank's gradients so far, by parameter.

    Each reduction adds it back before encoding, so that errors cancel over steps instead of adding up. It
    costs a float32 for each value. A NaN or infinity is never kept. Use one for each model.

    Args:
        scaler: the `torch.amp.GradScaler` in use, if any, so that residuals follow its scale, and
            those of a step that it skipped are dropped.
    """

    def __init__(self, scaler: Scaler | None = None) -> None:
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"mxcomm: a scaler has get_scale(), as GradScaler does; {scaler!r} has not")
        self._scaler = scaler
        self._residuals: dict[str, tuple[_Block, Tensor]] = {}
        self._model: int | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"scaler": self._scaler, "state": self._copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ErrorFeedback.__init__(self, state.get("scaler", state.get("_scaler")))
        # The first release pickled its attributes.
        self._residuals = state["_residuals"] if "_residuals" in state else _read(state["state"])

    def reset(self) -> None:
        """Forgets what has been left out so far. Call it after skipping a step that no scaler knows of."""
        self._residuals = {}

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of this rank's state, on the CPU, that every later release loads.

        Ranks' states differ, so each saves its own. `torch.distributed.checkpoint` does that by itself.
        """
        checkpoint.keep_by_rank(_FIELDS)
        return self._copy()

    def _copy(self) -> dict[str, Any]:
        rank, world = _place()
        return {
            "version": _VERSION,
            "rank": rank,
            "world_size": world,
            "residuals": {
                name: values.to("cpu", copy=True).flatten() for name, (_, values) in self._residuals.items()
            },
            "scales": {name: block.scale for name, (block, _) in self._residuals.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the state with one that this rank saved. After an error the state is unchanged.

        Another rank's, as from a framework that saves only rank 0 or a job of another size, gives a warning
        and an empty state. That loses no more than one step's rounding error.
        """
        residuals = _read(state_dict)
        saved, here = (state_dict["rank"], state_dict["world_size"]), _place()
        if dist.is_initialized() and saved != here:
            warnings.warn(
                f"mxcomm: the feedback state is of rank {saved[0]} of {saved[1]}, but this is rank {here[0]} "
                f"of {here[1]}: error feedback starts anew here, which loses one step's rounding error",
                stacklevel=2,
            )
            residuals = {}
        self._residuals = residuals

    def _adopt(self, model: nn.Module) -> dict[Tensor, str]:
        """Returns the keys of a model's parameters, which compiling or checkpointing it does not change."""
        if self._model not in (None, id(model)):
            raise ValueError("mxcomm: this ErrorFeedback serves another model, whose names could clash")
        self._model = id(model)
        return {parameter: exact.plain(name) for name, parameter in model.named_parameters()}

    def _loss_scale(self) -> float:
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
        if not 0 < scale < math.inf:
            raise ValueError(f"mxcomm: error feedback cannot follow a loss scale of {scale}")
        return scale

    def _lend(
        self, segments: tuple[Segment, ...], device: torch.device, scale: float, rows: int = 1
    ) -> Residual:
        """Returns the residual of a source whose rows each hold these segments, changing nothing yet."""
        for name, values in segments:
            if name in self._residuals and (kept := self._residuals[name][1].numel()) != rows * values:
                raise ValueError(
                    f"mxcomm: the residual of {name!r} has {kept} values, "
                    f"but its tensor now has {rows * values}"
                )
        return functools.partial(self._take, segments, device, scale, rows)

    def _take(
        self, segments: tuple[Segment, ...], device: torch.device, scale: float, rows: int
    ) -> tuple[Tensor, float]:
        with self._lock:
            block, _ = self._residuals.get(segments[0].name, (None, None))
            if block is None or block.layout != (segments, rows) or block.values.device != device:
                block = self._rearrange(segments, device, scale, rows)
            elif self._skipped(block, scale):
                block.values.zero_()
            factor, block.scale = scale / block.scale, scale
            return _on_this_stream(block.values), factor

    def _skipped(self, block: _Block, scale: float) -> bool:
        """A GradScaler backs off when it skips a step, whose other gradients may have been huge."""
        return scale < block.scale and hasattr(self._scaler, "get_backoff_factor")

    @torch.inference_mode(False)
    def _rearrange(
        self, segments: tuple[Segment, ...], device: torch.device, scale: float, rows: int
    ) -> _Block:
        """Gathers the segments' residuals, from wherever earlier calls left them, into a new block."""
        widths = [segment.values for segment in segments]
        matrix = torch.zeros(rows, sum(widths), dtype=torch.float32, device=device)
        block = _Block(matrix.view(-1), scale, (segments, rows))
        moved = {}
        for (name, _), view in zip(segments, matrix.split(widths, dim=1), strict=True):
            if name in self._residuals:
                home, values = self._residuals[name]
                if not self._skipped(home, scale):
                    view.copy_(_on_this_stream(values).reshape(view.shape)).mul_(scale / home.scale)
                home.layout = None
            moved[name] = block, view
        self._residuals.update(moved)
        return block


def check_feedback(feedback: ErrorFeedback | None) -> ErrorFeedback | None:
    if feedback is not None and not isinstance(feedback, ErrorFeedback):
        raise TypeError(f"mxcomm: feedback is an mxcomm.ErrorFeedback(), not {feedback!r}")
    return feedback


def _read(state: Mapping[str, Any]) -> dict[str, tuple[_Block, Tensor]]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("mxcomm: this is not the state_dict of an ErrorFeedback")
    if state["version"] != _VERSION:
        raise ValueError(
            f"mxcomm: the feedback state has version {state['version']}, "
            f"and this release reads version {_VERSION}"
        )
    if missing := _FIELDS - state.keys():
        raise ValueError(f"mxcomm: the feedback state lacks {', '.join(sorted(missing))}")
    residuals = {}
    for name, values in state["residuals"].items():
        scale = state["scales"].get(name)
        if not (isinstance(values, Tensor) and values.is_floating_point() and values.isfinite().all()):
            raise ValueError(f"mxcomm: the saved residual of {name!r} is not a tensor of finite values")
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise ValueError(f"mxcomm: the saved residual of {name!r} has the loss scale {scale}")
        block = _Block(values.detach().to("cpu", torch.float32, copy=True), scale)
        residuals[name] = block, block.values
    return residuals


def _on_this_stream(values: Tensor) -> Tensor:
    """Keeps the allocator from reusing a residual's memory while the current stream still works on it."""
    if values.is_cuda:
        values.record_stream(torch.cuda.current_stream(values.device))
    return values


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
