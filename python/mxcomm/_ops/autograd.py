"""Makes a collective differentiable. An asynchronous one is in flight between two nodes of the graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import pytorch, tap
from .._core import prepare
from .._core.group import Group
from .._core.kind import Collective
from .._native import layout, memory, tensors
from .._native.layout import Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE, EXCHANGE, POOLED, REDUCE_SCATTER
from .._policy import names, settings
from . import changes, passing

# An input of every differentiable call, so that its result always requires grad. Peers wait for a rank in
# backward even if its own input, being empty, needs no gradient.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


class Way(NamedTuple):
    """One direction: the collective, and the layout and type of its result."""

    what: Collective
    layout: Layout
    dtype: torch.dtype
    stock: Callable[..., dist.Work | None] | None = None
    """A reduction's namesake in PyTorch, from a flat destination and source, for where no codec applies."""
    dim: int = 0
    """Along which a reduction's shards are joined or cut."""


class Route(NamedTuple):
    """A collective and its transpose, which carries the gradients."""

    group: Group
    there: Way
    back: Way
    async_op: bool
    forward: bool = True

    def reverse(self) -> "Route":
        return Route(self.group, self.back, self.there, self.async_op, forward=False)


class Pending:
    """A differentiable exchange in flight. Leave its input unchanged until `wait` returns."""

    def __init__(self, route: Route, src: Tensor) -> None:
        tensors.check_memory(values := pytorch.arrived(src))
        self._flight = Flight(route, values.detach())
        self._result: Tensor | None = None
        self._token = _Depart.apply(src, ANCHOR, self._flight)
        """Links the two nodes. Its gradient is computed while the backward exchange is in flight."""

    @pytorch.not_compiled
    def wait(self) -> Tensor:
        """Returns the result. On a GPU it makes the current stream wait, not the host."""
        if self._result is None:
            self._result = _Arrive.apply(self._token, self._flight)
        return self._result


class Flight:
    """One direction's call, from its start to its arrival."""

    def __init__(self, route: Route, src: Tensor) -> None:
        if src.shape != route.back.layout.shape:
            raise ValueError(
                f"mxcomm: {route.there.what.name} needs an input of shape {list(route.back.layout.shape)} "
                f"on rank {route.group.rank}, not {list(src.shape)}"
            )
        self.route = route
        self.returning: Pending | None = None
        group, (what, recv, dtype, stock, dim), send = route.group, route.there, route.back.layout
        if what.codec == names.DELTA:
            enabled = encodable = changes.suits(src)
        else:
            enabled, encodable = settings.current().enabled, passing.is_encodable(src, what.codec)
        self._flat = what.pattern in (EXCHANGE, POOLED) and not (enabled and encodable)
        self._dst: Tensor | None = memory.empty(recv.shape, src.dtype if self._flat else dtype, src.device)
        self._work: dist.Work | None
        if not self._flat:
            dst = self._dst
            if what.pattern == ALL_REDUCE:  # It works in place.
                src = dst.copy_(src)
            elif what.pattern == REDUCE_SCATTER and dim:
                src = torch.stack(src.tensor_split(group.size, dim))
            if stock is None or (enabled and encodable):
                self._work = prepare.start(
                    group, what, send, recv, dst, src, route.async_op, route.forward, stock
                )
                return
            if encodable:
                prepare.observe(group, what, send, recv, src)
            self._work = stock(dst.view(-1), tensors.packed(src).view(-1), async_op=route.async_op)
            return
        # Without the kernels, each rank's values must lie together.
        flat = src.reshape(-1)
        if send.kind == layout.COLUMNS:
            flat = torch.cat([columns.flatten() for columns in src.split(list(send.sizes), 1)])
        dst, sizes = self._dst.view(-1), (layout.values_by_rank(recv), layout.values_by_rank(send))
        if enabled:
            recv, send = (Layout((), layout.RUNS, side) for side in sizes)
            self._work = prepare.start(group, what, send, recv, dst, flat, route.async_op)
        else:
            prepare.observe(group, what, send, recv, src)
            self._work = tap.unseen(
                dist.all_to_all_single, dst, flat.contiguous(), *sizes, group.process_group, route.async_op
            )

    def arrive(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
        dst, (what, recv, dtype, _, dim) = self._dst, self.route.there
        assert dst is not None
        self._dst = self._work = None  # The graph keeps the flight, and must not keep the tensor.
        if what.pattern == ALL_GATHER and dim:
            shards = dst.view(self.route.group.size, *self.route.back.layout.shape)
            return torch.cat(shards.unbind(), dim)
        if not self._flat:
            return dst
        if recv.kind == layout.COLUMNS:
            blocks = dst.view(-1).split(layout.values_by_rank(recv))
            dst = torch.cat(
                [block.view(recv.height, cols) for block, cols in zip(blocks, recv.sizes, strict=True)], 1
            )
        return (dst if what.factor == 1 else dst * what.factor).to(dtype)


def at_once(route: Route, src: Tensor) -> Tensor:
    """Makes a collective that the caller waits for, which takes one node of the graph and not two."""
    tensors.check_memory(values := pytorch.arrived(src))
    flight = Flight(route, values.detach())
    return _Whole.apply(src, ANCHOR, flight) if torch.is_grad_enabled() else flight.arrive()


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, anchor: Tensor, flight: Flight) -> Tensor:
        ctx.route = flight.route
        return flight.arrive()

    @staticmethod
    @pytorch.not_compiled  # Compiled autograd would trace it.
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return at_once(ctx.route.reverse(), grads[0]), None, None


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, anchor: Tensor, flight: Flight) -> Tensor:
        ctx.flight = flight
        return torch.empty(0, dtype=src.dtype, device=src.device)

    @staticmethod
    def backward(ctx: Any, *token: Tensor) -> tuple[Tensor, None, None]:
        returning, ctx.flight.returning = ctx.flight.returning, None
        return returning.wait(), None, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, flight: Flight) -> Tensor:
        ctx.flight = flight
        return flight.arrive()

    @staticmethod
    @pytorch.not_compiled  # Compiled autograd would trace it.
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        # The way back is differentiable in its turn, for a second derivative.
        flight = ctx.flight
        flight.returning = Pending(flight.route.reverse(), grads[0])
        return torch.empty(0, dtype=flight.route.back.dtype, device=grads[0].device), None
