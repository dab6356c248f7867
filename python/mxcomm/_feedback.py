"""Error feedback's state, and its checkpoints."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._reduce_layout import Segment
from ._reduce_transfer import Residual

_VERSION = 1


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
        scaler: the `torch.amp.GradScaler` in use, if any, so that residuals follow its scale.
    """

    def __init__(self, scaler: Scaler | None = None) -> None:
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"mxcomm: a scaler has get_scale(), as GradScaler does; {scaler!r} has not")
        self._scaler = scaler
        self._residuals: dict[str, tuple[_Block, Tensor]] = {}
        self._model: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of this rank's state, on the CPU, that every later release loads.

        Ranks' states differ, so each saves its own.
        """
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
        """Replaces the state with one that this rank saved. After an error the state is unchanged."""
        if not isinstance(state_dict, Mapping) or "version" not in state_dict:
            raise ValueError("mxcomm: this is not the state_dict of an ErrorFeedback")
        if state_dict["version"] != _VERSION:
            raise ValueError(
                f"mxcomm: the feedback state has version {state_dict['version']}, "
                f"and this release reads version {_VERSION}"
            )
        if missing := {"rank", "world_size", "residuals", "scales"} - state_dict.keys():
            raise ValueError(f"mxcomm: the feedback state lacks {', '.join(sorted(missing))}")
        saved, here = (state_dict["rank"], state_dict["world_size"]), _place()
        if dist.is_initialized() and saved != here:
            raise ValueError(
                f"mxcomm: the feedback state is of rank {saved[0]} of {saved[1]}, but this is rank {here[0]} "
                f"of {here[1]}: load each rank's own state, or start with an empty one"
            )
        residuals = {}
        for name, values in state_dict["residuals"].items():
            scale = state_dict["scales"].get(name)
            if not (isinstance(values, Tensor) and values.is_floating_point() and values.isfinite().all()):
                raise ValueError(f"mxcomm: the saved residual of {name!r} is not a tensor of finite values")
            if not (isinstance(scale, int | float) and 0 < scale < math.inf):
                raise ValueError(f"mxcomm: the saved residual of {name!r} has the loss scale {scale}")
            block = _Block(values.detach().to("cpu", torch.float32, copy=True), scale)
            residuals[name] = block, block.values
        self._residuals = residuals

    def _adopt(self, model: nn.Module) -> dict[Tensor, str]:
        """Returns the keys of a model's parameters, which compiling or checkpointing it does not change."""
        if self._model not in (None, id(model)):
            raise ValueError("mxcomm: this ErrorFeedback serves another model, whose names could clash")
        self._model = id(model)
        wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
        return {
            parameter: ".".join(part for part in name.split(".") if part not in wrappers)
            for name, parameter in model.named_parameters()
        }

    def _loss_scale(self) -> float:
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
        if not 0 < scale < math.inf:
            raise ValueError(f"mxcomm: error feedback cannot follow a loss scale of {scale}")
        return scale

    def _recall(
        self, segments: tuple[Segment, ...], device: torch.device, scale: float, rows: int = 1
    ) -> Residual:
        """Returns the residual of a source whose rows each hold these segments. The caller updates it."""
        block, _ = self._residuals.get(segments[0].name, (None, None))
        if block is None or block.layout != (segments, rows) or block.values.device != device:
            block = self._rearrange(segments, device, scale, rows)
        factor, block.scale = scale / block.scale, scale
        return Residual(block.values, factor)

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
                if values.numel() != view.numel():
                    raise ValueError(
                        f"mxcomm: the residual of {name!r} has {values.numel()} values, "
                        f"but its tensor now has {view.numel()}"
                    )
                view.copy_(values.reshape(view.shape)).mul_(scale / home.scale)
                home.layout = None
            moved[name] = block, view
        self._residuals.update(moved)
        return block


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
