"""What mxcomm keeps for each process group: call counts, agreement and the order of exchanges."""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist

from . import _agreement, _native, _settings
from ._agreement import Claim
from ._greeting import Greetings
from ._worker import Worker

DATA_TAG = 0x6D780002  # Reductions also use the next one.


class CodecChoice(Hashable, Protocol):
    def __call__(self, src: int, dst: int | None, values: int, cols: int | None = None, /) -> str:
        """Gives the codec for a message between two ranks; with no `dst`, one for all receivers."""


@functools.cache
def _always(codec: str) -> CodecChoice:
    return lambda src, dst, values, cols=None: codec


class Channel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        # Starting from different peers spreads the load.
        self.peers = [(self.rank + i) % self.size for i in range(1, self.size)]
        self.worker = Worker()
        pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, _, backend in pairs}
        self._calls: collections.Counter[str] = collections.Counter()
        self._seen: set[Hashable] = set()
        self._mismatches = 0

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("mxcomm: the process group has been destroyed")
        return group

    def backend(self, device: torch.device) -> str:
        if device.type not in self._backends:
            raise ValueError(f"mxcomm: the process group has no backend for tensors on {device}")
        return self._backends[device.type]

    def is_tagged(self, device: torch.device) -> bool:
        """Says whether this device's tensors travel as gloo's tagged messages, in the worker's order."""
        return self.backend(device) == "gloo" and device.type == "cpu"

    def count(self, name: str) -> int:
        """Counts a call of a collective, and returns how many came before it."""
        self._calls[name] += 1
        return self._calls[name] - 1

    def codecs(self, name: str, device: torch.device) -> CodecChoice:
        """Resolves a codec's name. The first use of `auto` or `fp8` is collective."""
        if not is_policy(name):
            return _always(_native.canonical(name))
        from . import _auto

        return _auto.resolve(name, self.group, device).codec

    def agree(self, device: torch.device, **facts: Any) -> None:
        """Raises MismatchError on every rank unless all have these facts and the same settings."""
        claim = self._bare_claim(facts)
        if self.is_tagged(device):
            self.worker.run(lambda: self.check(claim, device)())
        else:
            self.check(claim, device)()

    def agree_once(self, device: torch.device, **facts: Any) -> None:
        """Is `agree`, but does nothing for facts and settings that were agreed before."""
        key = "once", self._bare_claim(facts).facts
        if key not in self._seen:
            self.agree(device, **facts)
            self._seen.add(key)

    def _bare_claim(self, facts: dict[str, Any]) -> Claim:
        nothing = [""] * self.size
        return _agreement.claim(self.rank, facts | shared_settings(_settings.current()), nothing, nothing)

    def check(self, claim: Claim, device: torch.device) -> Callable[[], None]:
        """Starts to compare claims. Call the result before any transfer that relies on them."""
        if self.size == 1:
            return lambda: self._judge(claim, claim.balance)
        if self.is_tagged(device):
            return self.greet(claim, [0] * self.size)
        return self._check_by_reduction(claim, device)

    def greet(self, claim: Claim, filled: Sequence[int]) -> Callable[[], None]:
        """Is `check` on gloo, with this many bytes of `greetings.outgoing` for each peer."""
        total = self.greetings.start(self.group, claim.balance, filled)
        return lambda: self._judge(claim, total())

    @functools.cached_property
    def greetings(self) -> Greetings:
        return Greetings(self.size, self.peers)

    def _check_by_reduction(self, claim: Claim, device: torch.device) -> Callable[[], None]:
        total = torch.full((1,), claim.balance, dtype=torch.int64, device=device)
        work = self.group.allreduce([total])

        def finish() -> None:
            work.wait()
            # Reading the sum stalls a GPU's queue, so NCCL pays for a good message only with new facts.
            if self.backend(device) == "nccl" and (
                claim.facts in self._seen or torch.cuda.is_current_stream_capturing()
            ):
                torch._assert_async(total.logical_not(), "mxcomm: ranks disagree on a collective's sizes")
                return
            self._judge(claim, int(total))
            self._seen.add(claim.facts)

        return finish

    def _judge(self, claim: Claim, total: int) -> None:
        if total:
            self._mismatches += 1
            # The ranks may have counted different calls, and must end their warm-ups together.
            self._calls.clear()
            raise _agreement.explain(self.group.get_group_store(), self._mismatches, claim)


def shared_settings(settings: _settings.Settings) -> dict[str, Any]:
    """Returns the settings on which ranks must agree."""
    return {"enabled": settings.enabled, "warmup": settings.warmup, "min_bytes": settings.min_bytes}


def is_policy(name: str) -> bool:
    """Says whether a name stands for a choice that the ranks make together."""
    return isinstance(name, str) and name.lstrip().lower().startswith(("auto", "fp8"))


def spelling(name: str) -> str:
    """Returns a codec's or a policy's name in the form that ranks compare."""
    return "".join(name.lower().split()) if is_policy(name) else _native.canonical(name)


_lock = threading.Lock()
_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()
_inherited_world: dist.ProcessGroup | None = None


def _after_fork() -> None:
    global _inherited_world
    _inherited_world = dist.group.WORLD


os.register_at_fork(after_in_child=_after_fork)


def of(group: dist.ProcessGroup | None) -> Channel:
    """Returns a group's channel; None is the default group."""
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError("mxcomm: call torch.distributed.init_process_group first")
    if world is _inherited_world:
        raise RuntimeError("mxcomm: a forked process cannot use its parent's process groups")
    if group is None:
        group = world
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"mxcomm: this rank is not in the group, or {group!r} is no process group")
    with _lock:
        if group not in _channels:
            _channels[group] = Channel(group)
        return _channels[group]
