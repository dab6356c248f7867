"""Starts one reduction: picks its codec, has the ranks agree, counts its bytes and launches it."""

import functools
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from . import _agreement, _channel, _exchange, _native, _plan, _reduce_layout, _settings, _stats
from ._channel import Channel
from ._reduce_layout import Segment, Shards, count
from ._reduce_transfer import Residual, Transfer

# Values of one shard in a chunk. A GPU needs long chunks to hide its launches.
_DEVICE_CHUNK_VALUES = 1 << 23

Recall = Callable[[], Residual]
"""Fetches the residual, if the call turns out to be compressed."""

Stock = Callable[[Tensor, Tensor], object]
"""Fills a flat destination from a flat source with PyTorch's own collective, for a call that is raw."""


class Call:
    """One reduction of `src`, a tensor of one of the kernels' types."""

    def __init__(
        self,
        channel: Channel,
        name: str,
        codec: str,
        src: Tensor,
        shard_values: int,
        *,
        async_op: bool,
        steps: int | None = None,
    ) -> None:
        """`steps` counts towards the warm-up in place of calls, where a step makes many calls."""
        _native.check_values(src)
        self._channel, self._name, self._async_op = channel, name, async_op
        settings = _settings.current()
        self._facts = {"collective": name, "codec": _channel.spelling(codec), "dtype": src.dtype}
        self._facts |= _channel.shared_settings(settings)
        choose = channel.codecs(codec, src.device)
        self._calls = channel.count(name)
        self._codec = "none"
        if settings.compresses(self._calls if steps is None else steps, shard_values * src.element_size()):
            self._codec = _shared_codec(choose, channel.size, shard_values)
        self._compresses = self._codec != "none"
        if not self._compresses:  # "none" is float32, which would double a 16-bit tensor.
            self._codec = _stats.LOSSLESS[src.dtype]

    def all_reduce(
        self,
        tensor: Tensor,
        segments: tuple[Segment, ...],
        factor: float,
        recall: Recall | None,
        stock: Stock,
        *,
        pinned: bool = False,
    ) -> dist.Work | None:
        if pinned:
            shards = _reduce_layout.pinned_shards(segments, self._channel.size)
        else:
            shards = _reduce_layout.balanced_shards(segments, self._channel.size, self._codec)
        own = _reduce_layout.span(shards[self._channel.rank])
        residual = self._recall(recall)

        def move(transfer: Transfer, dst: Tensor, src: Tensor) -> None:
            transfer.all_reduce(dst, own, factor, residual)

        return self._launch(tensor, tensor, shards, (False, True), factor, move, stock)

    def reduce_scatter(
        self,
        dst: Tensor,
        src: Tensor,
        shards: Shards,
        factor: float,
        recall: Recall | None,
        stock: Stock | None,
    ) -> dist.Work | None:
        move = functools.partial(Transfer.reduce_scatter, factor=factor, residual=self._recall(recall))
        return self._launch(dst, src, shards, (False,), factor, move, stock)

    def all_gather(
        self, dst: Tensor, src: Tensor, shards: Shards, factor: float, stock: Stock | None
    ) -> dist.Work | None:
        move = functools.partial(Transfer.all_gather, factor=factor)
        return self._launch(dst, src, shards, (True,), factor, move, stock)

    def _recall(self, recall: Recall | None) -> Residual:
        self._facts["feedback"] = recall is not None
        return recall() if recall and self._compresses else Residual()

    def _launch(
        self,
        dst: Tensor,
        src: Tensor,
        shards: Shards,
        halves: tuple[bool, ...],
        factor: float,
        move: Callable[[Transfer, Tensor, Tensor], None],
        stock: Stock | None,
    ) -> dist.Work | None:
        """`halves` says of each half of the call whether it spreads shards, or else sums them."""
        channel, device = self._channel, src.device
        for tensor in (src, dst):  # Refuse bad memory before the peers commit themselves.
            _native.check_values(tensor)
            if tensor.is_contiguous():
                _native.address(tensor)
        if (
            any(size > 1 and not stride for size, stride in zip(dst.shape, dst.stride(), strict=True))
            and dst.numel()
        ):
            raise ValueError("mxcomm cannot write to an expanded tensor, whose values share memory")
        tagged = channel.is_tagged(device)
        limit = _plan.CHUNK_VALUES if tagged else _DEVICE_CHUNK_VALUES
        chunks = _reduce_layout.chunks(shards, channel.rank, self._codec, limit)
        transfer = Transfer(channel, chunks, self._codec, self._calls)
        claim = _claim(channel.rank, shards, self._codec, tuple((self._facts | {"factor": factor}).items()))
        # A GPU library's own reduction beats ours on raw values. gloo's cannot run on the worker's thread.
        if self._compresses or tagged:
            stock = None

        def job() -> None:
            # gloo aborts the process on a message that is too long, and is silent about a short one.
            channel.check(claim, device)()
            source = _native.packed(src.detach())
            self._record(transfer, source, shards, halves, stock is not None)
            target = source if dst is src else _native.packed(dst.detach())
            if stock is None:
                move(transfer, target.view(-1), source.view(-1))
            else:
                stock(target.view(-1), source.view(-1))
            if target.data_ptr() != dst.data_ptr():
                with torch.inference_mode():  # The caller's mode does not reach the worker's thread.
                    dst.copy_(target)

        return _exchange.launch(channel, dst, src, job, self._async_op)

    def _record(
        self, transfer: Transfer, src: Tensor, shards: Shards, halves: tuple[bool, ...], raw: bool
    ) -> None:
        rank, size = self._channel.rank, self._channel.size
        own, whole = count(shards[rank]), sum(map(count, shards))
        raw_bytes = src.element_size() * sum(
            own * (size - 1) if spreads else whole - own for spreads in halves
        )
        sent = raw_bytes if raw else sum(transfer.sent_bytes(spreads, src.device) for spreads in halves)
        pieces = [piece for chunk in transfer.chunks for piece in (chunk.own if halves[0] else chunk.pieces)]
        _stats.record(self._name, self._codec, src, pieces, raw_bytes, sent)


@functools.lru_cache(maxsize=1024)
def _shared_codec(choose: _channel.CodecChoice, world: int, values: int) -> str:
    """Returns the smallest of the senders' codecs: a sum's terms share one, and the slowest link rules."""
    codecs = sorted({choose(rank, None, values) for rank in range(world)})
    return min(codecs, key=lambda codec: _native.encoded_size(codec, 1, values))


@functools.lru_cache(maxsize=1024)
def _claim(rank: int, shards: Shards, codec: str, facts: tuple[tuple[str, object], ...]) -> _agreement.Claim:
    layout = zlib.crc32(repr(shards).encode())
    messages = [f"a share of {sum(map(count, shards))} values as {codec} (layout {layout:08x})"] * len(shards)
    return _agreement.claim(rank, dict(facts), messages, messages)
