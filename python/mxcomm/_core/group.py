"""What mxcomm keeps for each process group: its links, order, side streams, resolved codecs and failure."""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, pytorch
from .._links import shared
from .._links.agreement import MismatchError
from .._links.backend import BackendLink
from .._links.gloo import GlooLink
from .._links.link import Link
from .._links.peer_gpu import PeerGpuLink
from .._native.choices import Answer, Choice, Resolver
from .queue import Job, Queue
from .work import StreamWork, ThreadWork

_BRIEF_BYTES = 1 << 20
# Forward calls that wait for their recomputation, which follows within a step.
_MOST_REPLAYS = 1 << 16


class Group:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self.inherited = False
        self.kinds: dict[Hashable, Any] = {}
        self.agreed: set[Hashable] = set()
        self.policies: dict[tuple[str, str], Choice] = {}
        self.domains: dict[tuple[torch.device, int], Choice] = {}
        self.gpu_peers: dict[tuple[torch.device, int], PeerGpuLink] = {}
        self.resolver: Resolver | None = None
        self._links: dict[torch.device, Link] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._queue = Queue()
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._calls: collections.Counter[str] = collections.Counter()
        self._replays: collections.OrderedDict[int, int] = collections.OrderedDict()

    @property
    def process_group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("mxcomm: the process group has been destroyed")
        return group

    def link(self, device: torch.device) -> Link:
        with self._lock:
            if device not in self._links:
                group = self.process_group
                abilities = groups.abilities(group, device)
                if not abilities.tagged:
                    self._links[device] = BackendLink(group, device, abilities)
                else:  # One set of tags serves all devices.
                    tagged = (link for link in self._links.values() if link.threaded)
                    self._links[device] = next(tagged, None) or GlooLink(group, torch.device("cpu"))
            return self._links[device]

    def share_memory(self, link: Link, route: str, answer: Answer) -> None:
        """Lets shared memory take the place of gloo on each host. The first time, that is collective."""
        if isinstance(link, GlooLink) and link.beside is None and not link.alone:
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
            number = self._calls[name]
            self._calls[name] = number + 1
            if seed:
                self._replays[seed] = number
                if len(self._replays) > _MOST_REPLAYS:
                    self._replays.popitem(last=False)
        return number, seed

    def launch(
        self,
        link: Link,
        job: Job,
        dst: Tensor,
        src: Tensor,
        async_op: bool,
        overlaps: bool = False,
        talks: bool = False,
    ) -> dist.Work | None:
        """Runs a job that communicates: now, on the side stream, or on the group's threads.

        A job that `talks` makes several calls, between which no signal may stop it.
        """
        stream = None
        if dst.is_cuda and (async_op or link.threaded):
            stream = self._side_stream(dst.device)
            stream.wait_stream(torch.cuda.current_stream(dst.device))
            src.record_stream(stream)
            dst.record_stream(stream)
            job = functools.partial(_on_stream, stream, job, link.threaded)
        if not link.threaded:
            job(None)
            return StreamWork(dst, stream) if async_op else None
        if async_op:
            return ThreadWork(dst, self._queue.submit(job, overlaps))
        if src.nbytes + dst.nbytes <= _BRIEF_BYTES and not talks:
            self._queue.run(job)
        else:
            self._queue.submit(job, overlaps).finish()
        return None

    def check_alive(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"mxcomm: an earlier exchange on this process group failed: {self._failure}")

    def fail(self, link: Link, error: BaseException) -> None:
        """Takes the error that ended a call."""
        if isinstance(error, MismatchError):
            # All ranks stopped at the same point, with nothing in flight. They may have counted different
            # calls, and must end a warm-up together.
            with self._lock:
                self._calls.clear()
        else:  # What is in flight could be taken for a later call's.
            self._failure = str(error) or repr(error)
            link.hang_up()

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        return self._streams.get(device) or self._streams.setdefault(
            device, torch.cuda.Stream(device, priority=-1)
        )


def _on_stream(stream: torch.cuda.Stream, job: Job, wait: bool, agreed: Callable[[], None] | None) -> None:
    with torch.cuda.stream(stream):
        job(agreed)
    if wait:
        stream.synchronize()


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    if (world := dist.group.WORLD) is not None:
        _groups.setdefault(world, Group(world))
    for group in _groups.values():
        group.inherited = True


os.register_at_fork(after_in_child=_after_fork)


def find(named: groups.AnyGroup) -> Group | None:
    """Returns the object for a group, or None if this rank is not in it."""
    if (process_group := groups.resolve(named)) is None:
        return None
    group = _groups.get(process_group) or _groups.setdefault(process_group, Group(process_group))
    if group.inherited:
        raise RuntimeError("mxcomm: a forked process cannot use its parent's process groups")
    return group


def member(named: groups.AnyGroup) -> Group:
    if (group := find(named)) is None:
        raise ValueError("mxcomm: this rank is not in the group")
    return group
