"""The link through gloo's tagged sends and receives, which go on beside the caller's own collectives.

gloo aborts the process on a message that is too long, and is silent about one that is too short. So a call
starts with a header to each peer, of a known greatest size: the rank's balance, and any data that fits.
"""

import contextlib
import ctypes
import datetime
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups
from .._native.bases import length_at
from .._native.plan import Plan, Rounds, messages
from . import blame
from .agreement import Facts
from .link import Binding, Check, Link, Transfer, buffers
from .staged import StagedTransfer

# Messages of one tag match in order. Two calls may be in flight, and take turns with the next two tags.
_HEADER_TAG = 0x6D780001
_UNUSED_TAG = _HEADER_TAG + 3
_BALANCE = 8
ROOM = 1 << 15
"""The most data in a header."""

Message = tuple[int, int, int]
Posted = list[tuple[int, dist.Work]]


class GlooLink(Link):
    # A peer sends a chunk only once it hears of the receive, and that notice queues behind our own data. So
    # receives are posted well ahead, and few chunks are queued at a time.
    rounds = Rounds(8 << 20, min_chunk=128 << 10, max_chunk=768 << 10, lag=2, ahead=8)
    widening = 4
    route = "network"
    threaded = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        # Starting from different peers spreads the load.
        self.peers = [(self.rank + i) % self.size for i in range(1, self.size)]
        with torch.inference_mode(False):
            boxes = torch.zeros(2, self.size, _BALANCE + ROOM, dtype=torch.uint8, device="cpu")
        self.outboxes, self.inboxes = (side.unbind() for side in boxes)
        self.sent_balances, self.balances = boxes.numpy().view("int64")[:, :, 0]
        self.listening: Posted = []
        """The next call's headers are asked for early, which saves them a round trip."""
        self.calls = 0  # that the ranks have agreed on
        self.shared_memory: list[Callable[[], None]] | None = None
        """Hangs up the group's shared memory too. It is None until the ranks have looked for that."""

    def bind(self, plan: Plan, facts: Facts, check: Check) -> Binding:
        return GlooBinding(self, plan, facts)

    def backend(self) -> Any:
        return groups.backend_for_calls(self.group, self.device)

    def hang_up(self) -> None:
        for hang_up in self.shared_memory or ():
            hang_up()
        # gloo cannot be aborted, but a wait that times out closes all its connections.
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                self.backend().recv([self.inboxes[peer]], peer, _UNUSED_TAG).wait(
                    datetime.timedelta(milliseconds=1)
                )

    def lost(self, peer: int, error: RuntimeError) -> RuntimeError:
        """Returns the error for a peer that failed us, which may only have waited for another."""
        self.hang_up()
        culprit = blame.trace(groups.store(self.group), self.rank, peer)
        ranks = groups.global_ranks(self.group)
        alias = f" (rank {ranks[culprit]} of the job)" if ranks and ranks[culprit] != culprit else ""
        return RuntimeError(
            f"mxcomm: rank {culprit}{alias} has stopped, or did not make this call in time: {error}"
        )


class GlooBinding(Binding):
    """A plan's messages as this link sends them. Those of the ranks `elsewhere` are left to another link."""

    def __init__(self, link: GlooLink, plan: Plan, facts: Facts, elsewhere: Container[int] = ()) -> None:
        self.link, self.plan, self.facts = link, plan, facts
        rounds = [round for _, _, round in plan.steps if round is not None]

        def ours(words: list[int]) -> list[Message]:
            return [m for m in messages(words) if m[0] not in elsewhere]

        def remote(words: list[int]) -> list[Message]:
            return sorted((m for m in ours(words) if m[0] != link.rank), key=lambda m: m[0] < link.rank)

        def own(words: list[int]) -> list[tuple[int, int]]:
            return [(a, b) for peer, a, b in ours(words) if peer == link.rank]

        self.sends = [remote(round.sends) for round in rounds]
        self.receives = [remote(round.receives) for round in rounds]
        self.varies = [round.varies for round in rounds]
        self.copies = list(zip(own(rounds[0].receives), own(rounds[0].sends), strict=False))
        """Only a plan with no kernels, which has one round, leaves this rank's own bytes to the link."""

        def inlined(first: list[Message], boxes: tuple[Tensor, ...]) -> dict[int, tuple[int, int, int]]:
            """Lists the messages that fit in a header: the address there, and their start and length."""
            return {p: (boxes[p].data_ptr() + _BALANCE, a, b - a) for p, a, b in first if b - a <= ROOM}

        self.inlined_sends = inlined(self.sends[0], link.outboxes)
        self.inlined_receives = inlined(self.receives[0], link.inboxes)
        self.first_sends = [m for m in self.sends[0] if m[0] not in self.inlined_sends]
        self.first_receives = [m for m in self.receives[0] if m[0] not in self.inlined_receives]
        lengths = {peer: length for peer, (_, _, length) in self.inlined_sends.items()}
        self.headers = [(p, link.outboxes[p][: _BALANCE + lengths.get(p, 0)]) for p in link.peers]

    def open(self, dst: Tensor, src: Tensor) -> Transfer:
        memory = buffers(self.plan, dst, src)
        return StagedTransfer(self.plan, self.open_on, *memory) if src.is_cuda else self.open_on(*memory)

    def open_on(self, outgoing: Tensor, incoming: Tensor) -> Transfer:
        """Begins a call whose rounds lie in host memory."""
        return _Transfer(self, outgoing, incoming)


class _Transfer(Transfer):
    _tag = 0  # until the ranks have agreed
    _ended = 0  # rounds

    def __init__(self, binding: GlooBinding, outgoing: Tensor, incoming: Tensor) -> None:
        super().__init__(binding.plan, incoming.data_ptr())
        self._binding, self._link, self._backend = binding, binding.link, binding.link.backend()
        self._outgoing, self._incoming = outgoing, incoming
        self._arrivals: list[Posted] = []
        self._departures: list[Posted] = []

    def agree(self) -> None:
        if not self._tag:
            self._exchange_headers([(p, self._link.outboxes[p][:_BALANCE]) for p in self._link.peers])
            self._listen()

    def take_as_agreed(self) -> None:
        self._link.calls += 1
        self._tag = _HEADER_TAG + 1 + self._link.calls % 2

    def start(self, step: int) -> None:
        binding, backend, index = self._binding, self._backend, len(self._departures)
        sends, source, target = binding.sends[index], self._outgoing.data_ptr(), self._incoming.data_ptr()
        if not self._tag:
            for box, start, length in binding.inlined_sends.values():
                ctypes.memmove(box, source + start, length)
            self._exchange_headers(self._trimmed(binding.headers) if binding.varies[0] else binding.headers)
            for box, start, length in binding.inlined_receives.values():
                ctypes.memmove(target + start, box, length)
            self._listen()
            sends = binding.first_sends
            self._arrivals.append(self._post_all(backend.recv, self._incoming, binding.first_receives))
        for receives in binding.receives[len(self._arrivals) : index + 1 + self._link.rounds.ahead]:
            self._arrivals.append(self._post_all(backend.recv, self._incoming, receives))
        if binding.varies[index]:  # The receiver's box may be longer than the message.
            sends = [(peer, a, a + length_at(source + a, b - a)) for peer, a, b in sends]
        self._departures.append(self._post_all(backend.send, self._outgoing, sends))
        for (to, _), (start, end) in binding.copies:
            ctypes.memmove(target + to, source + start, end - start)

    def _trimmed(self, headers: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        """Cuts off the room that each header's message leaves empty."""
        inlined = self._binding.inlined_sends
        lengths = {peer: length_at(box, room) for peer, (box, _, room) in inlined.items()}
        return [(peer, data[: _BALANCE + lengths.get(peer, 0)]) for peer, data in headers]

    def wait(self, step: int) -> None:
        for posted in self._arrivals[self._ended], self._departures[self._ended]:
            self._finish(posted)
            posted.clear()
        self._ended += 1

    def _exchange_headers(self, headers: list[tuple[int, Tensor]]) -> None:
        link, backend, plan = self._link, self._backend, self._binding.plan
        posted, link.listening = link.listening, []
        posted = posted or [self._post(backend.recv, link.inboxes[p], p, _HEADER_TAG) for p in link.peers]
        link.sent_balances.fill(plan.balance)
        self._finish(posted + [self._post(backend.send, data, peer, _HEADER_TAG) for peer, data in headers])
        link.judge(plan.balance + sum(link.balances.tolist()), self._binding.facts, plan)
        self.take_as_agreed()

    def _listen(self) -> None:
        link = self._link
        if type(link.group) is not dist.ProcessGroup:  # Another object may share its connections.
            return
        with contextlib.suppress(RuntimeError):  # A peer may have made its last call, and left.
            link.listening = [(p, self._backend.recv([link.inboxes[p]], p, _HEADER_TAG)) for p in link.peers]

    def _post_all(self, call: Callable[..., dist.Work], memory: Tensor, spans: list[Message]) -> Posted:
        return [self._post(call, memory[a:b], peer, self._tag) for peer, a, b in spans] if spans else []

    def _post(
        self, call: Callable[..., dist.Work], data: Tensor, peer: int, tag: int
    ) -> tuple[int, dist.Work]:
        try:
            return peer, call([data], peer, tag)
        except RuntimeError as error:
            raise self._link.lost(peer, error) from None

    def _finish(self, posted: Posted) -> None:
        for peer, work in posted:
            try:
                work.wait()
            except RuntimeError as error:
                raise self._link.lost(peer, error) from None
            except BaseException as signal:  # gloo holds a signal back until its wait has ended.
                if not work.is_completed():
                    raise
                self.interruption = signal
