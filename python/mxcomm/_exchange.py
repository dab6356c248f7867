"""Starts one exchange: now, on the group's thread, or on a side stream."""

import datetime
import functools
from collections.abc import Callable
from concurrent import futures

import torch
import torch.distributed as dist
from torch import Tensor

from . import _channel, _layout, _native, _plan, _settings, _stats, _transfer
from ._channel import Channel
from ._layout import Layout


class _Work(dist.Work):
    """An exchange on a thread, or one that is enqueued on a GPU and ends at an event."""

    def __init__(self, dst: Tensor, done: futures.Future[None] | torch.cuda.Event | None) -> None:
        super().__init__()
        self._dst, self._done = dst, done

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if isinstance(self._done, futures.Future):
            self._done.result(timeout.total_seconds() if timeout else None)
        elif self._done is not None:
            torch.cuda.current_stream(self._dst.device).wait_event(self._done)
        return True

    def is_completed(self) -> bool:
        if isinstance(self._done, futures.Future):
            return self._done.done()
        return self._done is None or self._done.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        dst = self._dst
        result: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[dst.device] if dst.is_cuda else None
        )

        def settle(done: futures.Future[None]) -> None:
            if isinstance(error := done.exception(), Exception):
                result.set_exception(error)  # type: ignore[arg-type]
            else:
                result.set_result([dst])

        if isinstance(self._done, futures.Future):
            self._done.add_done_callback(settle)
        else:
            # The future's users wait for the stream on which its result is set.
            with torch.cuda.stream(_side_stream(dst.device) if dst.is_cuda else None):
                result.set_result([dst])
        return result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def start(
    channel: Channel,
    name: str,
    layout: Layout,
    dst: Tensor,
    src: Tensor,
    codec: str,
    *,
    factor: float = 1.0,
    async_op: bool = False,
) -> dist.Work | None:
    """Fills `dst`, which is contiguous, with `factor` times what the peers send of their `src`."""
    _native.check_memory(src)
    _native.check_memory(dst)
    device, settings, spelling = src.device, _settings.current(), _channel.spelling(codec)
    wide = src.dtype.is_complex or src.dtype is torch.float64
    if wide and settings.enabled and spelling != "none":
        raise TypeError(f"mxcomm does not compress {src.dtype}: cast the tensor, or pass codec='none'")
    tagged = channel.is_tagged(device)
    layout, src = _readable(layout, src.detach())
    _native.address(src), _native.address(dst)  # Refuse bad memory before the peers commit themselves.
    choose = channel.codecs(codec, device)
    calls = channel.count(name)
    rank = channel.rank
    plan = _plan.plan(name, layout, rank, src.dtype, spelling, choose, settings, min(calls, settings.warmup))

    def job() -> None:
        transfer = _transfer.in_chunks if tagged else _transfer.whole
        transfer(channel, plan, dst, src, calls * channel.size + rank, factor)
        _stats.record(name, plan.codec, src, plan.pieces, plan.raw_bytes, plan.encoded_bytes)

    return launch(channel, dst, src, job, async_op)


def launch(
    channel: Channel, dst: Tensor, src: Tensor, job: Callable[[], None], async_op: bool
) -> dist.Work | None:
    """Runs a job that communicates, reads `src` and writes `dst`."""
    device = src.device
    if channel.is_tagged(device):
        if async_op:
            return _Work(dst, channel.worker.submit(job))
        channel.worker.run(job)
    elif async_op and src.is_cuda:
        side = _side_stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        src.record_stream(side)
        dst.record_stream(side)
        with torch.cuda.stream(side):
            job()
        return _Work(dst, side.record_event())
    else:
        job()
    return _Work(dst, None) if async_op else None


def _readable(layout: Layout, src: Tensor) -> tuple[Layout, Tensor]:
    """Copies `src` only if the kernels cannot read it in place, as they can some columns of a matrix."""
    if src.dim() == 2 and not src.is_contiguous() and src.stride(1) == 1 and src.stride(0) >= src.shape[1]:
        layout = Layout(_layout.widened(layout.send, src.stride(0)), layout.recv)
        src = src.as_strided(layout.send.shape, [1])
    return layout, _native.packed(src)
