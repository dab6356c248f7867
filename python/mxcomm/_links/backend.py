"""The link through a backend's own collectives, as on NCCL. On a GPU it only enqueues."""

import collections
import contextlib

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, pytorch
from .._native.plan import ALL_TO_ALL, GATHER, SPREAD, Plan, Round, Rounds, messages
from .agreement import Facts
from .link import Check, Link, Transfer


class BackendLink(Link):
    # A round of 48 MiB lasts well beyond its launches, on NVLink too. A collective's cost on the host grows
    # with the ranks, and that of sends and receives from Python many times faster: hence the least chunks.
    rounds = Rounds(48 << 20, min_chunk=512 << 10, max_chunk=32 << 20, pair_chunk=8 << 20, collectives=True)
    route = "backend"
    threaded = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device, abilities: groups.Abilities) -> None:
        super().__init__(group, device)
        self.abilities = abilities
        self.alone |= abilities.hollow
        self.agreed: set[int] = set()
        self._totals: dict[int, Tensor] = {}
        # Reading a sum stalls a GPU's queue. But on ROCm a failed assertion is an abort with no message.
        self.asserts = (
            device.type == "cuda" and (abilities.batches or abilities.hollow) and not torch.version.hip
        )

    def open(self, plan: Plan, facts: Facts, check: Check, outgoing: Tensor, incoming: Tensor) -> Transfer:
        return _Transfer(self, plan, facts, check, outgoing, incoming)

    def total(self, beside: Tensor) -> Tensor:
        """Returns the place for a sum of balances. The calls on one stream use it in turn."""
        if (stream := pytorch.raw_stream(beside)) not in self._totals:
            with torch.inference_mode(False):
                self._totals[stream] = beside.new_empty(1, dtype=torch.int64)
        return self._totals[stream]

    def hang_up(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend can.
            self.group.abort()


class _Transfer(Transfer):
    def __init__(
        self, link: BackendLink, plan: Plan, facts: Facts, check: Check, outgoing: Tensor, incoming: Tensor
    ) -> None:
        self._link, self._group, self._outgoing, self._incoming = link, link.group, outgoing, incoming
        self._flying: collections.deque[list[dist.Work]] = collections.deque()
        self._check = None
        known = check is not Check.NOW and facts.digest in link.agreed
        if not (known and check is Check.FIRST):
            # The sum travels while the first round is encoded.
            total = link.total(outgoing).fill_(0 if link.abilities.hollow else plan.balance)
            self._check = self._group.allreduce([total]), total, known, facts, plan

    def agree(self) -> None:
        if self._check is None:
            return
        (work, total, known, facts, plan), self._check = self._check, None
        work.wait()
        if (known and self._link.asserts) or (total.is_cuda and torch.cuda.is_current_stream_capturing()):
            pytorch.assert_on_device(total.logical_not_(), "mxcomm: ranks disagree on a collective's sizes")
        else:
            self._link.judge(int(total), facts, plan)
            self._link.agreed.add(facts.digest)

    def start(self, round: Round) -> None:
        self.agree()
        shape, outgoing, incoming, sends, receives = round
        if shape == ALL_TO_ALL:
            works = [
                self._group.alltoall_base(self._incoming[incoming], self._outgoing[outgoing], receives, sends)
            ]
        elif shape == SPREAD:  # One collective costs the host far less than dozens of sends.
            data = self._outgoing[outgoing]
            words = data if len(data) % 8 else data.view(torch.int64)  # A GPU copies single bytes slowly.
            copies = words.repeat(len(sends) - sends.count(0)).view(torch.uint8)
            works = [self._group.alltoall_base(self._incoming[incoming], copies, receives, sends)]
        elif shape == GATHER:
            works = [groups.all_gather_bytes(self._group, self._incoming[incoming], self._outgoing[outgoing])]
        elif self._link.abilities.batches and (sends or receives):
            works = [groups.batch(self._group, self._link.device, lambda: self._post(round))]
        else:
            works = self._post(round)
        self._flying.append(works)

    def _post(self, round: Round) -> list[dist.Work]:
        group = self._group
        works = [group.recv([self._incoming[a:b]], peer, 0) for peer, a, b in messages(round.receives)]
        return works + [group.send([self._outgoing[a:b]], peer, 0) for peer, a, b in messages(round.sends)]

    def wait(self) -> None:
        for work in self._flying.popleft():
            work.wait()
