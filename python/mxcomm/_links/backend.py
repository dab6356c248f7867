"""The link through a backend's own collectives, as on NCCL. On a GPU it only enqueues."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, pytorch
from .._native import tensors
from .._native.bases import Lengths
from .._native.choices import Domains
from .._native.plan import (
    ALL_TO_ALL,
    FROM_ROOT,
    GATHER,
    IN_PLACE,
    SPREAD,
    WHOLE,
    Plan,
    Round,
    Rounds,
    messages,
)
from . import varying
from .agreement import Facts
from .inner import InnerGroups
from .link import Binding, Check, Link, Transfer, as_bytes

Launch = Callable[..., Any]
"""Starts a round, and returns what to wait for: a Work, a list of them, or None."""

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class BackendLink(Link):
    # A round of 48 MiB lasts well beyond its launches, on NVLink too. A collective's cost on the host grows
    # with the ranks, and that of sends and receives from Python many times faster: hence the least chunks.
    rounds = Rounds(48 << 20, min_chunk=512 << 10, max_chunk=32 << 20, pair_chunk=8 << 20, collectives=True)
    route = "backend"
    threaded = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device, abilities: groups.Abilities) -> None:
        super().__init__(group, device)
        self.abilities, self.backend = abilities, groups.backend_for_calls(group, device)
        self.alone |= abilities.fake
        self.agreed: set[int | tuple[int, int]] = set()
        """What the ranks have compared: digests of facts, and those digests with the balances of plans."""
        self.raw_stream = pytorch.raw_stream_getter(device)
        self.inner: InnerGroups | None = None
        # Those of domains that were stated earlier stay too, since a captured graph may use them.
        self._inner_groups: dict[tuple[tuple[int, ...], ...], InnerGroups] = {}
        self._totals: dict[int, Tensor] = {}
        self._stream: torch.cuda.Stream | None = None
        self._fence: tuple[Tensor, ...] = ()
        # Reading a sum stalls a GPU's queue. But on ROCm a failed assertion is an abort with no message.
        self.asserts = (
            device.type == "cuda" and (abilities.batches or abilities.fake) and not torch.version.hip
        )

    def bind(self, plan: Plan, facts: Facts, check: Check) -> Binding:
        return BackendBinding(self, plan, facts, check)

    def use_inner_groups(self, domains: Domains, make_token: Callable[[], str]) -> None:
        """Makes them, unless these domains have some. All ranks call it together."""
        if not self.has_inner_groups(domains):
            self._inner_groups[domains.members] = InnerGroups(self.group, self.device, domains, make_token())
        self.inner = self._inner_groups[domains.members]

    def has_inner_groups(self, domains: Domains) -> bool:
        return domains.members in self._inner_groups

    def end(self, aborted: bool) -> None:
        self.inner = None
        while self._inner_groups:
            self._inner_groups.popitem()[1].end(aborted)

    def total(self) -> Tensor:
        """Returns the place for a sum of balances. The calls on one stream use it in turn."""
        if (stream := self.raw_stream()) not in self._totals:
            with torch.inference_mode(False):
                self._totals[stream] = torch.empty(1, dtype=torch.int64, device=self.device)
        return self._totals[stream]

    def add_up(self, number: int) -> int:
        """Returns the sum of all ranks' numbers. On a GPU it does not wait for the caller's kernels."""
        if self._stream is None and self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device, priority=-1)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            total = self.total().fill_(number)
            groups.wait_for(self.backend.allreduce([total], groups.ALL_REDUCE_OPTIONS[False]))
            return int(total)

    def gather(self, own: Tensor) -> Tensor:
        """Returns a row for each rank's flat tensor. Unlike an all-to-all, it connects few ranks."""
        own, rows = own.to(self.device), own.new_empty(self.size, len(own), device=self.device)
        groups.wait_for(
            groups.all_gather_of(self.backend)(rows.view(-1), own, groups.ALL_GATHER_OPTIONS[False])
        )
        return rows.cpu()

    def fence(self) -> None:
        # NCCL runs a communicator's calls in order, on whatever streams. A message to oneself needs no peer.
        if self.device.type != "cuda" or not self.abilities.batches or self.alone:
            return
        if not self._fence:
            with torch.inference_mode(False):
                self._fence = torch.zeros(2, 16, dtype=torch.uint8, device=self.device).unbind()
        own = [(self.rank, self._fence[0])], [(self.rank, self._fence[1])]
        groups.wait_for(groups.post(self.backend, self.abilities, *own))

    def hang_up(self) -> None:
        self.end(aborted=True)
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend can.
            self.group.abort()


class BackendBinding(Binding, Transfer):
    """A plan's rounds as calls of the backend, with their arguments. It serves one call at a time.

    Slicing the workspace for every round of every call would cost as much as launching it. So the slices
    are kept, and only the memory behind them goes back to the allocator between calls.
    """

    def __init__(
        self, link: BackendLink, plan: Plan, facts: Facts, check: Check, driven: bool = False
    ) -> None:
        """With `driven`, another link takes the plan's steps, and gives this one rounds of its own."""
        self._link, self._plan, self._facts, self._check, self._inner = link, plan, facts, check, link.inner
        self.steps, self.compute = plan.steps, plan.compute  # type: ignore[assignment]
        # Only a plan of several chunks has kernels to run while a round travels.
        self._overlaps = driven or (len(plan.steps) > 1 and not plan.steps[1][0])
        self._agreement = facts.digest if check is Check.FIRST else (facts.digest, plan.balance)
        self._every_time = check is Check.ALWAYS or check is Check.ON_HOST
        self._outgoing = self._incoming = self._src = self._dst = _NOTHING
        self._storage: torch.UntypedStorage | None = None
        self._launches: dict[int, Launch] = {}
        self._flying: collections.deque[Any] = collections.deque()
        self._batch = varying.Batch()
        self._sum: tuple[Any, Tensor] | None = None

    def open(self, dst: Tensor, src: Tensor) -> Transfer:
        self.compare()
        if (inner := self._inner) is not None and inner.parent_timeout() != inner.timeout:
            inner.follow_timeout()
        self._src, self._dst = src, dst
        if src.dtype not in tensors.DTYPES:
            # No kernel reads it, so its one round goes from tensor to tensor.
            self._outgoing, self._incoming = as_bytes(src), as_bytes(dst)
        return self

    def workspace(self) -> int:
        if self._storage is not None:
            self._storage.resize_(self._plan.workspace)
        elif self._incoming is _NOTHING:
            memory = torch.empty(self._plan.workspace, dtype=torch.uint8, device=self._link.device)
            self._outgoing, self._incoming, self._storage = memory, memory, memory.untyped_storage()
        else:
            return 0
        return self._storage.data_ptr()

    def close(self) -> None:
        self._src, self._dst, self._sum = _NOTHING, _NOTHING, None
        if self._storage is not None and not self._flying and self._storage.resizable():
            self._storage.resize_(0)
            return
        # The slices are of the caller's tensors, or a failed call's rounds may still use them, or a backend
        # that is written in Python has lent them to NumPy.
        self._outgoing, self._incoming, self._storage = _NOTHING, _NOTHING, None
        self._launches.clear()
        self._flying.clear()

    def compare(self) -> None:
        """Starts to add up the ranks' balances, if that is due. The sum travels beside the first encode."""
        link = self._link
        if self._every_time or self._agreement not in link.agreed:
            total = link.total().fill_(0 if link.abilities.fake else self._plan.balance)
            self._sum = link.backend.allreduce([total], groups.ALL_REDUCE_OPTIONS[self._overlaps]), total

    def agree(self) -> None:
        if self._sum is None:
            return
        (work, total), self._sum, link = self._sum, None, self._link
        groups.wait_for(work)
        known = self._check is not Check.ON_HOST and self._facts.digest in link.agreed
        if (known and link.asserts) or pytorch.is_capturing(total):
            pytorch.assert_on_device(total.logical_not_(), "mxcomm: ranks disagree on a collective's sizes")
        else:
            link.judge(int(total), self._facts, self._plan)
            link.agreed.add(self._facts.digest)
        if self._check is Check.ONCE:
            link.agreed.add(self._agreement)

    def start(self, step: int) -> None:
        if self._sum is not None:
            self.agree()
        round: Round = self.steps[step][2]  # type: ignore[assignment]
        if round.varies:
            return self._start_varying(round)
        if round.shape == IN_PLACE:
            return self._flying.append(self._gather_in_place(round))
        if (launch := self._launches.get(step)) is None:
            launch = self._launches[step] = self._prepare(round)
        self._flying.append(launch(self._src) if round.from_source else launch())
        return None

    def _start_varying(self, round: Round) -> None:
        backend, abilities = self._backend(round.level), self._link.abilities
        work, lengths = varying.start(backend, abilities, self._incoming, round, self._overlaps, self._batch)
        self._flying.append(_Varying(work, lengths, self.tell_lengths))

    def _gather_in_place(self, round: Round) -> Any:
        parts = as_bytes(self._dst).view(-1, round.incoming.stop)
        pairs = zip(parts.unbind(), parts[:, round.outgoing].unbind(), strict=True)
        return groups.all_gather_each(self._backend(round.level), self._link.abilities, pairs)

    def start_round(self, round: Round) -> None:
        self._flying.append(self._prepare(round)())

    def wait(self, step: int) -> None:
        if isinstance(oldest := self._flying[0], list):
            groups.wait_for(oldest)
        elif oldest is not None:
            oldest.wait()
        self._flying.popleft()

    def _backend(self, level: int) -> Any:
        return self._link.backend if self._inner is None or level == WHOLE else self._inner.backends[level]

    def _prepare(self, round: Round) -> Launch:
        shape, outgoing, incoming, sends, receives, level, from_source, _ = round
        link, backend, overlaps = self._link, self._backend(level), self._overlaps
        if shape == FROM_ROOT:
            return functools.partial(groups.broadcast, backend, self._incoming[incoming], sends[0], overlaps)
        if shape == GATHER:
            gather, options = groups.all_gather_of(backend), groups.ALL_GATHER_OPTIONS[overlaps]
            return functools.partial(gather, self._incoming[incoming], self._outgoing[outgoing], options)
        if shape != ALL_TO_ALL and shape != SPREAD:
            outbox = [(peer, self._outgoing[a:b]) for peer, a, b in messages(sends)]
            inbox = [(peer, self._incoming[a:b]) for peer, a, b in messages(receives)]
            return functools.partial(groups.post, backend, link.abilities, outbox, inbox)
        dst, options = self._incoming[incoming], groups.ALL_TO_ALL_OPTIONS[overlaps]
        if from_source:
            dtype, size = self._src.dtype, self._src.itemsize
            values = slice(outgoing.start // size, outgoing.stop // size)
            counts = [count // size for count in receives], [count // size for count in sends]
            return functools.partial(_send_source, backend, dst.view(dtype), values, *counts, options)
        if shape == SPREAD:
            return functools.partial(_spread, backend, dst, self._outgoing[outgoing], round, options)
        return functools.partial(
            backend.alltoall_base, dst, self._outgoing[outgoing], receives, sends, options
        )


class _Varying(NamedTuple):
    """A round in flight whose lengths depend on the data."""

    started: Any
    lengths: Lengths
    tell: Callable[[Lengths], None]

    def wait(self) -> None:
        groups.wait_for(self.started)
        self.tell(self.lengths)


def _send_source(
    backend: Any, dst: Tensor, values: slice, receives: list[int], sends: list[int], options: Any, src: Tensor
) -> Any:
    if src.dim() != 1 or values.stop - values.start != src.numel():
        src = src.detach().view(-1)[values]
    return backend.alltoall_base(dst, src, receives, sends, options)


def _spread(backend: Any, dst: Tensor, data: Tensor, round: Round, options: Any) -> Any:
    """Sends the same bytes to several ranks. One collective costs the host far less than dozens of sends."""
    words = data if len(data) % 8 else data.view(torch.int64)  # A GPU copies single bytes slowly.
    copies = words.repeat(len(round.sends) - round.sends.count(0)).view(torch.uint8)
    return backend.alltoall_base(dst, copies, round.receives, round.sends, options)
