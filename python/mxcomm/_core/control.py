"""What ranks tell each other apart from tensors, and the codecs that they choose that way."""

import dataclasses
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._links.link import Check
from .._native import plan as plans
from .._native.layout import RUNS, Layout
from .._native.plan import Policy
from .._policy import auto, names, settings
from .group import Group
from .kind import Collective, Kind
from .run import Run


def _swap(
    group: Group,
    dst: Tensor,
    src: Tensor,
    receives: list[int],
    sends: list[int],
    what: Collective,
    **facts: Any,
) -> None:
    """Exchanges bytes, outside the statistics, and returns once they have arrived."""
    kind = Kind(group, what, (torch.uint8,) * 2, src.device, settings.current(), plans.fixed("none"), **facts)
    plan = kind.plan(Layout((), RUNS, sends), Layout((), RUNS, receives), 0)
    group.launch(kind.link, Run(kind, plan, dst, src, Check.NOW).go, dst, src, async_op=False)
    if dst.is_cuda:
        torch.cuda.current_stream(dst.device).synchronize()


def agree(group: Group, device: torch.device, codec: str = "none", **facts: Any) -> None:
    """Raises MismatchError on every rank unless all have these facts and the same settings."""
    nothing, none = torch.empty(0, dtype=torch.uint8, device=device), [0] * group.size
    _swap(group, nothing, nothing, none, none, Collective("agreement", plans.EXCHANGE, codec), **facts)


def agree_once(group: Group, device: torch.device, **facts: Hashable) -> None:
    """Is `agree`, but does nothing for facts and settings that were agreed before."""
    if (key := (*facts.items(), dataclasses.replace(settings.current(), sample_every=0))) not in group.agreed:
        agree(group, device, "none", **facts)
        group.agreed.add(key)


_SHARING = Collective("sharing", plans.EXCHANGE, "none")


def share(group: Group, device: torch.device, data: bytes) -> list[bytes]:
    """Returns every rank's bytes."""

    def gather(own: Tensor, sizes: list[int]) -> Tensor:
        own = own.view(torch.uint8).to(device)
        everyones = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        _swap(group, everyones, own.repeat(group.size), sizes, [len(own)] * group.size, _SHARING)
        return everyones.cpu()

    sizes = gather(torch.tensor([len(data)], device="cpu"), [8] * group.size).view(torch.int64).tolist()
    parts = gather(torch.tensor(bytearray(data), dtype=torch.uint8, device="cpu"), sizes).split(sizes)
    return [part.numpy().tobytes() for part in parts]


def policy(group: Group, codec: str, device: torch.device) -> Policy:
    """Resolves a codec's name. The first use of `auto` or `fp8` is collective."""
    name = names.spelling(codec)
    if not names.by_job(name):
        return plans.fixed(name)
    if (name, device.type) not in group.policies:
        # Resolving communicates, which would hang if some rank had named a plain codec.
        limit = os.environ.get("MXCOMM_AUTO_MAX_ERROR", "").strip() if name == "auto" else ""
        agree(group, device, name, max_error=limit)

        def swap(sizes: list[int]) -> None:
            dst, src = (torch.empty(sum(sizes), dtype=torch.uint8, device=device) for _ in range(2))
            _swap(group, dst, src.zero_(), sizes, sizes, _SHARING)

        answers = auto.Answers(group.link(device).device, lambda data: share(group, device, data), swap)
        group.resolver = group.resolver or auto.resolver(group.process_group)
        group.policies[name, device.type] = group.resolver.resolve(
            name, group.rank, group.size, device, answers.give
        )
    return group.policies[name, device.type]
