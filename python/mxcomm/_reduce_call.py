"""Starts one reduction: picks its codec, has the ranks agree, counts its bytes and launches it."""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch import Tensor

from . import _agreement, _channel, _exchange, _native, _reduce_layout, _settings, _stats
from ._channel import Channel
from ._reduce_layout import Segment, Shards, count
from ._reduce_transfer import Residual, Rest, Transfer
from ._worker import Worker

# Values of one shard in a chunk: enough to hide its messages and launches, and few enough that the link
# is idle only briefly while the first is encoded and the last decoded.
_HOST_CHUNK_VALUES = 1 << 20
_DEVICE_CHUNK_VALUES = 1 << 23

_trailers: weakref.WeakKeyDictionary[Channel, Worker] = weakref.WeakKeyDictionary()

Recall = Callable[[], Residual]
"""Fetches the residual, if the call turns out to be compressed."""

Stock = Callable[[Tensor, Tensor], object]
"""Fills a flat destination from a flat source with PyTorch's own collective, for a call that is raw."""


class Pact:
    """One check that the ranks agree, whose outcome holds for all calls that share it."""

    def __init__(self) -> None:
        self._checked = False
        self._mismatch: _agreement.MismatchError | None = None

    def ensure(self, channel: Channel, claim: _agreement.Claim, device: torch.device) -> None:
        if not self._checked:
            self._checked = True
            try:
                channel.check(claim, device)()
            except _agreement.MismatchError as error:
                self._mismatch = error
        if self._mismatch is not None:
            raise self._mismatch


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
        pact: Pact | None = None,
    ) -> None:
        """`steps` counts towards the warm-up in place of calls, where a step makes many calls."""
        _native.check_values(src)
        self._channel, self._name, self._async_op = channel, name, async_op
        self._pact = pact or Pact()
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
        bucket: bool = False,
    ) -> dist.Work | None:
        """A `bucket` shares no memory or residual with other calls in flight, so they may overlap."""
        if bucket and recall:
            shards = _reduce_layout.pinned_shards(segments, self._channel.size)
        else:
            shards = _reduce_layout.balanced_shards(segments, self._channel.size, self._codec)
        own = _reduce_layout.span(shards[self._channel.rank])
        residual = self._recall(recall)

        def move(transfer: Transfer, dst: Tensor, src: Tensor) -> Rest:
            return transfer.all_reduce(dst, own, factor, residual)

        return self._launch(tensor, tensor, shards, (False, True), factor, move, stock, bucket)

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
        move: Callable[[Transfer, Tensor, Tensor], Rest],
        stock: Stock | None,
        overlaps: bool = False,
    ) -> dist.Work | None:
        """`halves` says of each half of the call whether it spreads shards, or else sums them."""
        channel, device = self._channel, src.device
        for tensor in (src, dst):  # Refuse bad memory before the peers commit themselves.
            _native.check_values(tensor)
            if tensor.is_contiguous():
                _native.address(tensor)
        if dst.numel() and any(n > 1 and not step for n, step in zip(dst.shape, dst.stride(), strict=True)):
            raise ValueError("mxcomm cannot write to an expanded tensor, whose values share memory")
        tagged = channel.is_tagged(device)
        limit = _HOST_CHUNK_VALUES if tagged else _DEVICE_CHUNK_VALUES
        chunks = _reduce_layout.chunks(shards, channel.rank, self._codec, limit)
        transfer = Transfer(channel, chunks, self._codec, self._calls, trails=overlaps and tagged)
        claim = _claim(channel.rank, shards, self._codec, tuple((self._facts | {"factor": factor}).items()))
        # A GPU library's own reduction beats ours on raw values. gloo's cannot run on the worker's thread.
        if self._compresses or tagged:
            stock = None

        def job() -> Iterator[None]:
            # gloo aborts the process on a message that is too long, and is silent about a short one.
            self._pact.ensure(channel, claim, device)
            source = _native.packed(src.detach())
            target = source if dst is src else _native.packed(dst.detach())
            self._record(transfer, source, shards, halves, stock is not None)
            if stock is None:
                rest = move(transfer, target.view(-1), source.view(-1))
                yield
                rest()
            else:
                stock(target.view(-1), source.view(-1))
            if target.data_ptr() != dst.data_ptr():
                with torch.inference_mode():  # The caller's mode does not reach the worker's thread.
                    dst.copy_(target)

        stages = job()
        if not transfer.trails:
            return _exchange.launch(channel, dst, src, lambda: _exhaust(stages), self._async_op)
        # With one thread the link would idle between calls, while ranks agree and the ends are coded.
        started = channel.worker.submit(lambda: next(stages))
        trailer = _trailers.get(channel) or _trailers.setdefault(channel, Worker())
        return _exchange._Work(dst, trailer.submit(lambda: _exhaust(stages, after=started)))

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


def _exhaust(stages: Iterator[None], after: Future[None] | None = None) -> None:
    if after is not None:
        after.result()
    for _ in stages:
        pass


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
