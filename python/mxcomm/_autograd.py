"""Makes an exchange differentiable, with each direction in flight between two nodes of the graph."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _channel, _exchange, _memory, _native
from ._channel import Channel
from ._layout import Layout


class Direction(NamedTuple):
    """How values travel forward or backward."""

    codec: str
    factor: float = 1.0  # applied on receipt


def backward_codec(forward: str, backward: str | None) -> str:
    """Pairs the default forward codec with mx4:16, and any other with itself. It checks both names."""
    forward = _channel.spelling(forward)
    if backward is not None:
        return _channel.spelling(backward)
    return "mx4:16" if forward == "mx4:8" else forward


@dataclasses.dataclass
class Route:
    """One call's way there and back."""

    channel: Channel
    name: str
    layout: Layout
    forward: Direction
    backward: Direction
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    async_op: bool
    _flight: tuple[Tensor, dist.Work | None] | None = None

    def depart(self, src: Tensor, forward: bool) -> None:
        if forward:
            name, layout, way, dtype = "forward", self.layout, self.forward, self.output_dtype
        else:
            name, layout, way, dtype = "backward", self.layout.reverse(), self.backward, self.input_dtype
        dst = _memory.empty(layout.recv.shape, dtype, src.device)
        work = _exchange.start(
            self.channel,
            f"{self.name}.{name}",
            layout,
            dst,
            src,
            way.codec,
            factor=way.factor,
            async_op=self.async_op,
        )
        self._flight = dst, work

    def arrive(self) -> Tensor:
        assert self._flight is not None
        dst, work = self._flight
        if work is not None:
            work.wait()
        self._flight = None  # The graph keeps the route, and must not keep the tensor.
        return dst


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, anchor: Tensor, route: Route) -> Tensor:
        ctx.route = route
        route.depart(src, forward=True)
        return src.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *token: Tensor) -> tuple[Tensor, None, None]:
        return ctx.route.arrive(), None, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return route.arrive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.route.depart(grad, forward=False)
        return grad.new_empty(0, dtype=ctx.route.input_dtype), None


class Pending:
    """A differentiable exchange in flight. Leave its input unchanged until `wait` returns."""

    def __init__(self, route: Route, src: Tensor) -> None:
        _native.check_memory(src)
        if src.shape != route.layout.send.shape:
            raise ValueError(
                f"mxcomm: {route.name} needs an input of shape {list(route.layout.send.shape)} "
                f"on rank {route.channel.rank}, not {list(src.shape)}"
            )
        self._route = route
        self._result: Tensor | None = None
        # Peers wait for this rank in backward even if its own input, being empty, needs no gradient.
        anchor = torch.empty(0, dtype=torch.float32, device=src.device, requires_grad=True)
        self._token = _Depart.apply(src, anchor, route)

    @torch._disable_dynamo
    def wait(self) -> Tensor:
        """Returns the result. On a GPU it makes the current stream wait, not the host."""
        if self._result is None:
            self._result = _Arrive.apply(self._token, self._route)
        return self._result
