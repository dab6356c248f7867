"""What ranks tell each other apart from tensors, and the codecs and domains that they find that way."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._links.link import Check
from .._links.peer_gpu import PeerGpuLink
from .._native import choices
from .._native.choices import Choice
from .._native.layout import RUNS, Layout
from .._native.plan import EXCHANGE
from .._policy import auto, hardware, names, settings
from .group import Group
from .kind import Collective, Kind
from .run import Run

_SHARING = Collective("sharing", EXCHANGE, "none")
_describe_once = functools.cache(hardware.describe)


@dataclasses.dataclass
class _Talk:
    """Exchanges bytes outside the statistics, from within a job of the group."""

    group: Group
    device: torch.device

    def swap(
        self, src: Tensor, receives: list[int], sends: list[int], what: Collective = _SHARING, **facts: Any
    ) -> Tensor:
        types, none = (torch.uint8, torch.uint8), choices.fixed("none")
        kind = Kind(self.group, what, types, self.device, settings.current(), none, **facts)
        plan = kind.plan(Layout((), RUNS, sends), Layout((), RUNS, receives), 0)
        Run(kind, plan, dst := src.new_empty(sum(receives)), src, Check.NOW).go()
        if dst.is_cuda:
            torch.cuda.current_stream(dst.device).synchronize()
        return dst

    def swap_zeros(self, sizes: list[int], what: Collective = _SHARING, **facts: Any) -> None:
        self.swap(torch.zeros(sum(sizes), dtype=torch.uint8, device=self.device), sizes, sizes, what, **facts)

    def agree(self, codec: str, **facts: Any) -> None:
        self.swap_zeros([0] * self.group.size, Collective("agreement", EXCHANGE, codec), **facts)

    def share(self, data: bytes) -> list[bytes]:
        """Returns every rank's bytes."""
        ranks = self.group.size

        def gather(own: Tensor, sizes: list[int]) -> Tensor:
            own = own.view(torch.uint8).to(self.device)
            return self.swap(own.repeat(ranks), sizes, [len(own)] * ranks).cpu()

        sizes = gather(torch.tensor([len(data)], device="cpu"), [8] * ranks).view(torch.int64).tolist()
        parts = gather(torch.tensor(bytearray(data), dtype=torch.uint8, device="cpu"), sizes).split(sizes)
        return [part.numpy().tobytes() for part in parts]

    def answers(self) -> auto.Answers:
        return auto.Answers(
            self.group.link(self.device).device, self.share, self.swap_zeros, hardware.describe
        )


def _in_turn(group: Group, device: torch.device, job: Callable[[_Talk], None]) -> None:
    """Talks once the group's earlier calls have ended, and waits for that."""
    nothing = torch.empty(0, device=device)
    group.launch(group.link(device), lambda _: job(_Talk(group, device)), nothing, nothing, False, talks=True)


def agree_once(group: Group, device: torch.device, **facts: Hashable) -> None:
    """Raises MismatchError on every rank unless all have these facts and settings, if they are new."""
    if (key := (*facts.items(), *settings.shared(settings.current()).items())) not in group.agreed:
        _in_turn(group, device, lambda talk: talk.agree("none", **facts))
        group.agreed.add(key)


def policy(group: Group, codec: str, device: torch.device) -> Choice:
    """Resolves a codec's name. The first use of `auto` or `fp8` is collective."""
    name = names.spelling(codec)
    if not names.by_job(name):
        return choices.fixed(name)

    def resolve(talk: _Talk) -> None:
        # Resolving communicates, which would hang if some rank had named a plain codec.
        limit = os.environ.get("MXCOMM_AUTO_MAX_ERROR", "").strip() if name == "auto" else ""
        talk.agree(name, max_error=limit)
        resolver = group.resolver = group.resolver or auto.resolver(group.process_group)
        found = resolver.resolve(name, group.rank, group.size, device, talk.answers().give)
        group.policies[name, device.type] = found

    if (name, device.type) not in group.policies:
        _in_turn(group, device, resolve)
    return group.policies[name, device.type]


def find_domains(kind: Kind, statement: int) -> None:
    """Tells a kind of call its group's domains and route, from within a job. Finding them is collective."""
    group, link = kind.group, kind.link
    maps = kind.place[0] != 0 and settings.route(kind.options) == "peer"
    answers = _Talk(group, link.device).answers()._replace(describe=_describe_once, level=logging.WARNING)
    # The host cannot wait during a capture.
    capturing = link.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if (key := (link.device, statement)) not in group.domains and not link.alone and not capturing:
        group.share_memory(group.link(link.device), settings.route(kind.options), answers.give)
        stated = kind.options.domain.strip() or os.environ.get("MXCOMM_DOMAIN", "")
        group.domains[key] = choices.domains(stated, group.rank, group.size, link.device, answers.give)
    if maps and key not in group.gpu_peers:
        if capturing:
            raise RuntimeError(
                "mxcomm: on the route 'peer', a group must make a call before a graph captures one"
            )
        group.gpu_peers[key] = PeerGpuLink(link, group.domains.get(key), answers.give)
    if maps and not kind.verbatim and group.gpu_peers[key].suits(kind.exchanges):
        kind.divide(group.domains.get(key), group.gpu_peers[key])
    elif link.alone or key in group.domains:
        kind.divide(group.domains.get(key), group.link(link.device) if link.threaded else None)
