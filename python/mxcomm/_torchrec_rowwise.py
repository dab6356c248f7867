"""The reduce-scatter of TorchRec's row-wise tables, whose backward is an all-gather."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _layout, _memory
from ._autograd import Direction, Pending, Route
from ._channel import Channel
from ._layout import Layout, Side
from ._reduce_call import Call
from ._reduce_layout import count


class _ReduceRoute(Route):
    """Its layout sends each rank's shard of the input, and receives this rank's."""

    def depart(self, src: Tensor, forward: bool) -> None:
        shards = self.layout.send.pieces
        largest = max(map(count, shards))
        if forward:
            dst = _memory.empty(self.layout.recv.shape, self.output_dtype, src.device)
            call = Call(self.channel, f"{self.name}.forward", self.forward.codec, src, largest, async_op=True)
            work = call.reduce_scatter(dst, src, shards, self.forward.factor, None, None)
        else:
            dst = _memory.empty(self.layout.send.shape, self.input_dtype, src.device)
            call = Call(
                self.channel, f"{self.name}.backward", self.backward.codec, src, largest, async_op=True
            )
            work = call.all_gather(dst, src, shards, self.backward.factor, None)
        self._flight = dst, work


def start(
    src: Tensor,
    channel: Channel,
    forward: Direction,
    backward: Direction,
    output_dtype: torch.dtype,
    *,
    input_splits: Sequence[int] | None = None,
    batch_size_per_rank_per_feature: Sequence[Sequence[int]] | None = None,
    embedding_dims: Sequence[int] = (),
) -> Pending:
    """Starts to sum the ranks' partial embeddings, each sample on its own rank. The sizes are TorchRec's."""
    rank = channel.rank
    shape: tuple[int, ...]
    if batch_size_per_rank_per_feature is None:
        send = _layout.split("input", tuple(src.shape), input_splits, channel.size)
        shape = (input_splits[rank] if input_splits else len(src) // channel.size, *src.shape[1:])
    else:
        # A host that holds no table gets an empty list.
        batches = batch_size_per_rank_per_feature or [[]] * channel.size
        blocks = [list(zip(batch, embedding_dims, strict=False)) for batch in batches]
        sizes = [sum(rows * cols for rows, cols in features) for features in blocks]
        send, shape, src = _layout.stacked((sum(sizes),), blocks), (sizes[rank],), src.reshape(-1)
    layout = Layout(send, Side(shape, ()))
    route = _ReduceRoute(
        channel, "torchrec.row_wise", layout, forward, backward, src.dtype, output_dtype, True
    )
    return Pending(route, src)
