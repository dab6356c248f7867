"""The link through peer memory on a GPU. What leaves the domain takes the backend's sends and receives."""

import contextlib
import json

from torch import Tensor

from .._compat import pytorch, timeouts
from .._native.choices import Answer, Choice
from .._native.peer_gpu import GpuPeers
from .._native.plan import PAIRS, Plan, Round
from .agreement import Facts
from .backend import BackendLink
from .link import Check, Link, Transfer


class PeerGpuLink(Link):
    route = "peer memory"
    threaded = False

    def __init__(self, backend: Link, domains: Choice | None, answer: Answer) -> None:
        """Maps the memory of this rank's domain, and tests it. All ranks call it together."""
        if not isinstance(backend, BackendLink):
            raise RuntimeError("mxcomm: the route 'peer' takes GPU tensors only in an NCCL or RCCL group")
        super().__init__(backend.group, backend.device)
        self.backend, self.alone = backend, backend.alone
        seconds, place = timeouts.seconds(self.group, self.device), (self.rank, self.size)
        self.peers = GpuPeers(domains, place, self.device, seconds, None if self.alone else answer)
        self.rounds = self.peers.rounds

    def suits(self, exchange: bool) -> bool:
        """Says whether to take a call. Across domains an exchange's many sends would hold the host up."""
        return bool(self.peers.handle) and (bool(self.peers.whole) or not exchange)

    def open(self, plan: Plan, facts: Facts, check: Check, outgoing: Tensor, incoming: Tensor) -> Transfer:
        return _Transfer(self, (plan, facts, check, outgoing, incoming))

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # The GPU itself may be the failure.
            self.peers.hang_up()
        self.backend.hang_up()


class _Transfer(Transfer):
    """The GPU compares the calls of a domain. The backend does so only where the host must know."""

    def __init__(self, link: PeerGpuLink, call: tuple[Plan, Facts, Check, Tensor, Tensor]) -> None:
        self._link, self._call = link, call
        self._outer: Transfer | None = None

    def _agreed(self) -> Transfer:
        if self._outer is None:
            link, (_, facts, _, workspace, _) = self._link, self._call
            if (
                link.peers.whole
                and facts.digest not in link.backend.agreed
                and not pytorch.is_capturing(workspace)
            ):
                # A rank that takes this for a known call is not coming to the backend.
                link.peers.greet(pytorch.raw_stream(workspace))
                pytorch.synchronize(workspace)
            link.peers.check()
            self._outer = link.backend.open(*self._call)
            self._outer.agree()
        return self._outer

    def agree(self) -> None:
        self._agreed()

    def start(self, round: Round) -> None:
        self._agreed().start(round)

    def wait(self) -> None:
        self._agreed().wait()

    def run(self, plan: Plan, memory: bytes) -> None:
        link, facts = self._link, self._call[1]
        # At a kind's first call, a mismatch can still be explained, and leave the group usable.
        if not link.peers.whole or facts.digest not in link.backend.agreed:
            self.agree()
        link.peers.run(plan, facts.digest, memory, self._move, timeouts.seconds(link.group, link.device))

    def _move(self, question: str, text: str) -> str:
        if question == "start":
            self.start(Round(PAIRS, slice(0), slice(0), *json.loads(text)))
        else:
            self.wait()
        return ""
