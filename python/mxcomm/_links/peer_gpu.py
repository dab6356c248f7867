"""The link through peer memory on a GPU. What leaves the domain takes the backend's sends and receives."""

import contextlib
import json

from torch import Tensor

from .._compat import pytorch, timeouts
from .._native.choices import Answer, Domains
from .._native.peer_gpu import GpuPeers
from .._native.plan import PAIRS, Plan, Round
from .agreement import Facts
from .backend import BackendBinding, BackendLink
from .link import ONE_STEP, Binding, Check, Link, Transfer


class PeerGpuLink(Link):
    route = "peer memory"
    threaded = False

    def __init__(self, backend: Link, domains: Domains | None, answer: Answer) -> None:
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

    def bind(self, plan: Plan, facts: Facts, check: Check) -> Binding:
        return _Binding(self, plan, facts, check)

    def fence(self) -> None:
        self.backend.fence()

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # The GPU itself may be the failure.
            self.peers.hang_up()
        self.backend.hang_up()


class _Binding(Binding, Transfer):
    """The GPU compares the calls of a domain. The backend does so only where the host must know."""

    def __init__(self, link: PeerGpuLink, plan: Plan, facts: Facts, check: Check) -> None:
        self._link, self._plan, self._facts, self.steps = link, plan, facts, ONE_STEP
        self._outer = BackendBinding(link.backend, plan, facts, check, driven=True)

    def open(self, dst: Tensor, src: Tensor) -> Transfer:
        self._src: Tensor | None = src
        self._agreed = False
        return self

    def workspace(self) -> int:
        return self._outer.workspace()

    def agree(self) -> None:
        if self._agreed:
            return
        link, src, self._agreed = self._link, self._src, True
        assert src is not None
        if link.peers.whole and not self._is_known() and not pytorch.is_capturing(src):
            # A rank that takes this for a known call is not coming to the backend.
            link.peers.greet(pytorch.raw_stream(src))
            pytorch.synchronize(src)
        link.peers.check()
        self._outer.compare()
        self._outer.agree()

    def _is_known(self) -> bool:
        return self._facts.digest in self._link.backend.agreed

    def compute(self, step: int, memory: bytes) -> None:
        link = self._link
        # At a kind's first call, a mismatch can still be explained, and leave the group usable.
        if not link.peers.whole or not self._is_known():
            self.agree()
        seconds = timeouts.seconds(link.group, link.device)
        link.peers.run(self._plan, self._facts.digest, memory, self._move, seconds)

    def _move(self, question: str, text: str) -> str:
        if question == "start":
            self._outer.start_round(Round(PAIRS, slice(0), slice(0), *json.loads(text)))
        else:
            self._outer.wait(0)
        return ""

    def close(self) -> None:
        self._src = None
        self._outer.close()
