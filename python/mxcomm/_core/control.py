"""What ranks tell each other apart from tensors, and the codecs and domains that they find that way."""

import dataclasses
import enum
import functools
import logging
import os
import secrets
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._links import inner
from .._links.backend import BackendLink
from .._links.link import Check
from .._links.peer_gpu import PeerGpuLink
from .._native import choices
from .._native.choices import Choice, Domains
from .._native.layout import RUNS, Layout
from .._native.plan import EXCHANGE
from .._policy import auto, hardware, names, network, settings
from .call import PreparedCall
from .group import Group
from .kind import Collective, Kind


@dataclasses.dataclass
class Messenger:
    """Exchanges bytes outside the statistics, from within a job of the group."""

    group: Group
    device: torch.device

    def _call(
        self, name: str, codec: str, receives: list[int], sends: list[int], check: Check, **facts: Any
    ) -> PreparedCall:
        what = Collective(name, EXCHANGE, codec, check=check)
        types, none = (torch.uint8, torch.uint8), choices.fixed("none")
        kind = Kind(self.group, what, types, self.device, settings.current(), none, **facts)
        # On a backend's link, an agreement is its check alone. NCCL's all-to-all would connect all ranks.
        stock = None if any(sends) or name == "timing" else lambda dst, src: None
        return PreparedCall(kind, Layout((), RUNS, sends).words(), Layout((), RUNS, receives).words(), stock)

    def swap(self, name: str, src: Tensor, receives: list[int], sends: list[int]) -> Tensor:
        self._call(name, "none", receives, sends, Check.ON_HOST).run(dst := src.new_empty(sum(receives)), src)
        if dst.is_cuda:
            torch.cuda.current_stream(dst.device).synchronize()
        return dst

    def swap_zeros(self, sizes: list[int]) -> None:
        self.swap("timing", torch.zeros(sum(sizes), dtype=torch.uint8, device=self.device), sizes, sizes)

    def agree(self, codec: str, name: str = "agreement", /, **facts: Any) -> None:
        """Raises MismatchError on every rank unless all are here, with these facts."""
        self.agreement(codec, name, Check.ON_HOST, **facts)()

    def agreement(self, codec: str, name: str, check: Check, /, **facts: Any) -> Callable[[], None]:
        """Returns `agree` in a form that is quick to call again."""
        nothing, zeros = torch.empty(0, dtype=torch.uint8, device=self.device), [0] * self.group.size
        return functools.partial(self._call(name, codec, zeros, zeros, check, **facts).run, nothing, nothing)

    def poll(self, codec: str, name: str, /, **facts: Any) -> Callable[[int], list[int]]:
        """Returns a function that gives every rank's number. On a link with threads it does `agree` too."""
        if not self.group.link(self.device).threaded:
            return lambda own: self.gather(torch.tensor([own], device="cpu")).flatten().tolist()
        sizes = [8] * self.group.size
        call = self._call(name, codec, sizes, sizes, Check.ON_HOST, **facts)

        def ask(own: int) -> list[int]:
            src = torch.full([len(sizes)], own, dtype=torch.int64, device=self.device)
            call.run((dst := torch.empty_like(src)).view(torch.uint8), src.view(torch.uint8), plain=True)
            return dst.tolist()

        return ask

    def gather(self, own: Tensor) -> Tensor:
        """Returns a row for each rank's flat tensor, in host memory. They must be equally long."""
        ranks, link, data = self.group.size, self.group.link(self.device), own.view(torch.uint8)
        if isinstance(link, BackendLink):
            return link.gather(data).view(own.dtype)
        sizes = [len(data)] * ranks
        rows = self.swap("sharing", data.to(self.device).repeat(ranks), sizes, sizes)
        return rows.cpu().view(ranks, -1).view(own.dtype)

    def share(self, data: bytes) -> list[bytes]:
        """Returns every rank's bytes."""
        if not self.group.link(self.device).threaded:  # The other links compare every call.
            self.agree("none", "sharing")
        sizes = self.gather(torch.tensor([len(data)], device="cpu")).flatten().tolist()
        rows = self.gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)).numpy()
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def token(self) -> str:
        """Returns a text that is the same on all ranks, and that no group has had before."""
        return self.share(secrets.token_hex(8).encode())[0].decode()

    def answers(self) -> auto.Answers:
        return auto.Answers(
            self.group.link(self.device).device, self.share, self.swap_zeros, hardware.describe
        )


def _in_turn(group: Group, device: torch.device, job: Callable[[Messenger], object]) -> None:
    """Runs a job once the group's earlier calls have ended, and waits for it."""

    def run(_: object) -> None:
        job(Messenger(group, device))

    group.launch(group.link(device), run, [torch.empty(0, device=device)], [], False, talks=True)


def agree_once(group: Group, device: torch.device, **facts: Hashable) -> None:
    """Raises MismatchError on every rank unless all have these facts and settings, if they are new."""
    if (key := (*facts.items(), *settings.shared(settings.current()).items())) not in group.agreed:
        _in_turn(group, device, lambda messenger: messenger.agree("none", **facts))
        group.agreed.add(key)


class Vote(enum.IntEnum):
    """What a rank thinks of rounding a call. The values add up without carrying, for 2**24 ranks."""

    NEITHER = 0
    FOR = 1
    AGAINST = 1 << 24


def vote(group: Group, device: torch.device, own: Vote, subject: Hashable) -> bool:
    """Says whether some rank is for rounding a call and none against. It waits for the ranks' hosts.

    On a link with threads it is made from within a job of the group.
    """
    link = group.link(device)
    if link.alone:
        return own is Vote.FOR
    if not isinstance(link, BackendLink):
        total = int(Messenger(group, device).gather(torch.tensor([own], device="cpu")).sum())
    elif _is_capturing(device):
        # The host cannot wait now. The eager calls before a capture have shown what the ranks think.
        return group.verdicts.get((subject, own), False)
    else:
        total = link.add_up(own)
    verdict = group.verdicts[subject, own] = Vote.FOR <= total < Vote.AGAINST
    return verdict


def policy(group: Group, codec: str, device: torch.device) -> Choice:
    """Resolves a codec's name. The first use of `auto` or `fp8` is collective."""
    name = names.spelling(codec)
    if not names.by_job(name):
        return choices.fixed(name)

    def resolve(messenger: Messenger) -> None:
        # Resolving communicates, which would hang if some rank had named a plain codec.
        limit = os.environ.get("MXCOMM_AUTO_MAX_ERROR", "").strip() if name == "auto" else ""
        messenger.agree(name, max_error=limit)
        resolver = group.resolver = group.resolver or auto.resolver(group.process_group)
        found = resolver.resolve(name, group.rank, group.size, device, messenger.answers().give)
        group.policies[name, device.type] = found

    if (name, device.type) not in group.policies:
        _in_turn(group, device, resolve)
    return group.policies[name, device.type]


def _answers(messenger: Messenger) -> choices.Answer:
    return messenger.answers()._replace(describe=hardware.describe_once, level=logging.WARNING).give


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _domains(messenger: Messenger, options: settings.Settings, statement: int) -> Domains | None:
    """Finds a group's domains the first time, from within a job. The host cannot wait during a capture."""
    group, device = messenger.group, messenger.device
    if (key := (device, statement)) not in group.domains:
        if group.link(device).alone or _is_capturing(device):
            return None
        group.share_memory(group.link(device), settings.route(options), _answers(messenger))
        stated = settings.domain(options)
        group.domains[key] = Domains(stated, group.rank, group.size, device, _answers(messenger))
    return group.domains[key]


def is_one_domain(group: Group, device: torch.device) -> bool:
    """Says whether all of a group's ranks are known to be in one domain. The first time, it is collective."""
    device, options, statement = group.link(device).device, settings.current(), settings.statements
    if (key := (device, statement)) not in group.domains and not group.link(device).alone:
        _in_turn(group, device, lambda messenger: _domains(messenger, options, statement))
    return key in group.domains and len(group.domains[key].members) == 1


def has_fast_network(group: Group, device: torch.device) -> bool:
    """Says whether all of a group's GPUs are known to have one. The first time, it is collective."""

    def ask(messenger: Messenger) -> None:
        group.fast_networks[device] = set(messenger.share(bytes([network.is_fast(device)]))) == {b"\1"}

    if device not in group.fast_networks and not group.link(device).alone and not _is_capturing(device):
        _in_turn(group, device, ask)
    return group.fast_networks.get(device, False)


def find_domains(kind: Kind, statement: int) -> None:
    """Tells a kind of call its group's domains and its route, from within a job. It is collective."""
    group, device = kind.group, kind.link.device
    messenger, key = Messenger(group, device), (device, statement)
    domains, link = _domains(messenger, kind.options, statement), group.link(kind.device)
    if kind.place[0] != 0 and not kind.lossless and settings.route(kind.options) == "peer":
        if key not in group.gpu_peers:
            if _is_capturing(device):
                raise RuntimeError(
                    "mxcomm: on the route 'peer', a group must make a call before a graph captures one"
                )
            group.gpu_peers[key] = PeerGpuLink(link, domains, _answers(messenger))
        if not kind.verbatim and group.gpu_peers[key].suits(kind.exchanges):
            return kind.use(domains, group.gpu_peers[key])
    if domains is None:
        return kind.use(None, link) if link.alone else None
    if (
        kind.exchanges
        or not isinstance(link, BackendLink)
        or not inner.are_possible(link.group, device, domains)
    ):
        return kind.use(domains, link)
    if _is_capturing(device) and not link.has_inner_groups(domains):
        # NCCL cannot make communicators now. This call takes the group's own, and a later one makes them.
        search = kind.find_domains
        kind.use(domains, link)
        kind.find_domains = search
        return None
    link.use_inner_groups(domains, messenger.token)
    return kind.use(domains, link, inner=True)
