"""The message with which every exchange on gloo starts: the rank's balance, and any data that fits."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

# gloo matches messages by tag, apart from its collectives and from messages with other tags.
_TAG = 0x6D780001
_HEAD = 16  # The balance, padded so that the data is aligned for any type.
ROOM = 1 << 15


class Greetings:
    """A box to and from each peer. gloo accepts a message that is shorter than the box."""

    def __init__(self, size: int, peers: Sequence[int]) -> None:
        self._peers = peers
        with torch.inference_mode(False):
            boxes = torch.zeros(2, size, _HEAD + ROOM, dtype=torch.uint8, device="cpu")
        self._out, self._in = (side.unbind() for side in boxes)
        self.outgoing, self.incoming = (side[:, _HEAD:].unbind() for side in boxes)
        self._balances = boxes.numpy().view("int64")[:, :, 0]

    def start(self, group: dist.ProcessGroup, balance: int, filled: Sequence[int]) -> Callable[[], int]:
        """Sends each peer the first `filled[peer]` bytes of `outgoing[peer]`.

        The result waits for `incoming`, and returns the sum of all ranks' balances.
        """
        self._balances[0] = balance
        works = [group.recv([self._in[peer]], peer, _TAG) for peer in self._peers]
        works += [group.send([self._out[peer][: _HEAD + filled[peer]]], peer, _TAG) for peer in self._peers]

        def finish() -> int:
            for work in works:
                work.wait()
            return balance + sum(self._balances[1].tolist())

        return finish
