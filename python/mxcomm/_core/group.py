"""What mxcomm keeps for each process group: its prepared calls, links, order and failure."""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import barrier, groups, pytorch
from .._links import shared
from .._links.agreement import MismatchError
from .._links.backend import BackendLink
from .._links.gloo import GlooLink
from .._links.link import Link
from .._links.peer_gpu import PeerGpuLink
from .._native.choices import Answer, Choice, Domains, Resolver
from .queue import Job, Queue
from .work import StreamWork, ThreadWork

_BRIEF_BYTES = 1 << 20
# Forward calls that wait for their recomputation, which follows within a step.
_MOST_REPLAYS = 1 << 16
_MOST_CALLS, _MOST_EXCHANGES = 4096, 32


class Group:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self.inherited = False
        self.failure: str | None = None
        self.calls: dict[Hashable, Any] = {}
        """Prepared calls by their signatures, which hold the version of the settings."""
        self.kinds: dict[Hashable, Any] = {}
        self.fast_networks: dict[torch.device, bool] = {}
        self.agreed: set[Hashable] = set()
        self.policies: dict[tuple[str, str], Choice] = {}
        self.domains: dict[tuple[torch.device, int], Domains] = {}
        self.gpu_peers: dict[tuple[torch.device, int], PeerGpuLink] = {}
        self.bases: dict[torch.device, Any] = {}
        """Those of the codec delta, as `changes.GroupBases`."""
        self.resolver: Resolver | None = None
        self.verdicts: dict[Hashable, bool] = {}
        """The outcomes of the ranks' latest votes."""
        self.busy_stream: torch.cuda.Stream | None = None
        """The side stream, while an asynchronous call may still be running there."""
        self._exchanges: collections.deque[Hashable] = collections.deque()
        self._seen: collections.deque[int] = collections.deque(maxlen=_MOST_EXCHANGES)
        self._links: dict[torch.device, Link] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._queue = Queue()
        self._lock = threading.Lock()
        self._counts: dict[str, int] = {}
        self._replays: collections.OrderedDict[int, int] = collections.OrderedDict()

    @property
    def process_group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("mxcomm: the process group has been destroyed")
        return group

    def remember(self, signature: Hashable, call: Any) -> None:
        if len(self.calls) >= _MOST_CALLS:
            self.calls.clear()
        self.calls[signature] = call

    def remember_exchange(self, signature: Hashable, call: Any) -> None:
        """Keeps an all-to-all once its splits have come again. Most never do, and are best freed at once."""
        if (seen := hash(signature)) not in self._seen:
            return self._seen.append(seen)
        if len(self._exchanges) == _MOST_EXCHANGES:
            self.calls.pop(self._exchanges.popleft(), None)
        self._exchanges.append(signature)
        return self.remember(signature, call)

    def link(self, device: torch.device) -> Link:
        with self._lock:
            if device not in self._links:
                group = self.process_group
                abilities = groups.abilities(group, device)
                groups.watch_ends(_end)
                if not abilities.tagged:
                    self._links[device] = BackendLink(group, device, abilities)
                else:  # One set of tags serves all devices.
                    tagged = (link for link in self._links.values() if link.threaded)
                    self._links[device] = next(tagged, None) or GlooLink(group, torch.device("cpu"))
            return self._links[device]

    def share_memory(self, link: Link, route: str, answer: Answer) -> None:
        """Lets shared memory take the place of gloo on each host. The first time, that is collective."""
        if isinstance(link, GlooLink) and link.shared_memory is None and not link.alone:
            new = shared.connect(link, route, answer)
            with self._lock:
                self._links = {device: new if old is link else old for device, old in self._links.items()}

    def count(self, name: str, repeatable: bool) -> tuple[int, int]:
        """Counts a call of a collective. Returns how many came before it, and a seed for it or 0.

        If it is `repeatable`, a checkpointed call gets the same again when it is recomputed. Checkpointing
        restores PyTorch's generator for that, so a draw from it tells which call this is.
        """
        seed = 0
        if repeatable and pytorch.may_be_recomputed():
            seed = int(torch.randint(1, 1 << 62, (), device="cpu"))
        with self._lock:
            if seed in self._replays and pytorch.in_backward():
                return self._replays[seed], seed
            number = self._counts.get(name, 0)
            self._counts[name] = number + 1
            if seed:
                self._replays[seed] = number
                if len(self._replays) > _MOST_REPLAYS:
                    self._replays.popitem(last=False)
        return number, seed

    def launch(
        self,
        link: Link,
        job: Job,
        results: Sequence[Tensor],
        others: Sequence[Tensor],
        async_op: bool,
        *,
        overlaps: bool = False,
        talks: bool = False,
        fences: bool = True,
    ) -> dist.Work | None:
        """Runs a job that communicates: now, on the side stream, or on the group's threads.

        Args:
            results: the tensors that it fills, on its device. It also uses the `others`.
            overlaps: it may run beside its neighbours, if they say so too.
            talks: it makes several calls, between which no signal may stop it.
            fences: a wait for a later call of the process group must cover it.
        """
        first, stream = results[0], None
        if first.is_cuda and (async_op or link.threaded):
            stream = self._side_stream(first.device)
            stream.wait_stream(torch.cuda.current_stream(first.device))
            for tensor in *results, *others:
                tensor.record_stream(stream)
            end = stream.synchronize if link.threaded else link.fence if fences else None
            job = functools.partial(_on_stream, stream, job, end)
        if not link.threaded:
            if stream is None and self.busy_stream is not None:
                self._follow(self.busy_stream)
            job(None)
            self.busy_stream = stream or self.busy_stream
            return StreamWork(results, stream) if async_op else None
        if async_op:
            barrier.watch(_pending)
            return ThreadWork(results, self._queue.submit(job, overlaps))
        if sum(tensor.nbytes for tensor in (*results, *others)) <= _BRIEF_BYTES and not talks:
            self._queue.run(job)
        else:
            self._queue.submit(job, overlaps).finish()
        return None

    def _follow(self, side: torch.cuda.Stream) -> None:
        """Puts a call on the current stream behind the asynchronous ones, as their communicator would."""
        capturing = torch.cuda.is_current_stream_capturing()
        with torch.cuda.stream(side):
            if torch.cuda.is_current_stream_capturing() != capturing:  # One of the two is not in the graph.
                return
        if not capturing and side.query():
            self.busy_stream = None
        else:
            torch.cuda.current_stream(side.device).wait_stream(side)

    def pending(self) -> Callable[[], None]:
        """Returns a wait for the calls that the group's threads have been given so far."""
        return self._queue.pending()

    def end(self, aborted: bool) -> None:
        """Frees all that the group holds, when its process group is destroyed or aborted."""
        if not aborted:  # Peers wait for them. gloo, too, ends its calls before it goes.
            self.pending()()
        for link in list(self._links.values()):
            link.end(aborted)
        for kept in self.calls, self.kinds, self.bases, self.gpu_peers, self._links:
            kept.clear()

    def fail(self, link: Link, error: BaseException) -> None:
        """Takes the error that ended a call."""
        if isinstance(error, MismatchError):
            # All ranks stopped at the same point, with nothing in flight. They may have counted different
            # calls, and must end a warm-up together.
            with self._lock:
                self._counts.clear()
        else:  # What is in flight could be taken for a later call's.
            self.failure = str(error) or repr(error)
            link.hang_up()

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        return self._streams.get(device) or self._streams.setdefault(
            device, torch.cuda.Stream(device, priority=-1)
        )


def _on_stream(
    stream: torch.cuda.Stream, job: Job, end: Callable[[], None] | None, agreed: Callable[[], None] | None
) -> None:
    with torch.cuda.stream(stream):
        job(agreed)
        if end is not None:
            end()


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()


def _pending(process_group: dist.ProcessGroup) -> Callable[[], None] | None:
    group = _groups.get(process_group)
    return None if group is None or group.inherited else group.pending()


def _end(process_group: dist.ProcessGroup, aborted: bool) -> None:
    if (group := _groups.get(process_group)) is not None and not group.inherited:
        group.end(aborted)


def finish_all() -> None:
    """Waits for every group's asynchronous calls, as gloo does for its own when a process ends."""
    for group in list(_groups.values()):
        if not group.inherited:
            group.pending()()


def _after_fork() -> None:
    if (world := dist.group.WORLD) is not None:
        _groups.setdefault(world, Group(world))
    for group in _groups.values():
        group.inherited = True


os.register_at_fork(after_in_child=_after_fork)


def find(named: groups.AnyGroup) -> Group | None:
    """Returns the object for a group, or None if this rank is not in it."""
    process_group = groups.world.default_pg if named is None else named
    if type(process_group) is not dist.ProcessGroup and (process_group := groups.resolve(named)) is None:
        return None
    group = _groups.get(process_group) or _groups.setdefault(process_group, Group(process_group))
    if group.inherited:
        raise RuntimeError("mxcomm: a forked process cannot use its parent's process groups")
    return group


def member(named: groups.AnyGroup) -> Group:
    if (group := find(named)) is None:
        raise ValueError("mxcomm: this rank is not in the group")
    return group
