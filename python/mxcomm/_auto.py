"""Resolves the codec names `auto` and `fp8` for a process group."""

import bisect
import dataclasses
import hashlib
import json
import logging
import os
import weakref
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist

from . import _channel, _native, _survey
from ._channel import Channel
from ._survey import Job

_log = logging.getLogger("mxcomm")


class Policy(Protocol):
    def codec(self, src: int, dst: int | None, values: int, cols: int | None = None) -> str:
        """Gives the codec for a message between two ranks; with no `dst`, one for all receivers."""


@dataclasses.dataclass(frozen=True)
class _Fixed:
    name: str

    def codec(self, src: int, dst: int | None, values: int, cols: int | None = None) -> str:
        return self.name


class _Planned:
    """Looks messages up in a job's last plan."""

    def __init__(self, job: Job) -> None:
        self._links = links = job["links"]
        self._by_error = [c["name"] for c in sorted(job.get("codecs", []), key=lambda c: c["error"])]
        self._choices: list[list[Job]] = [[] for _ in links]
        for choice in job["plans"][-1]["choices"] if links else []:
            self._choices[choice["link"]].append(choice)
        speeds = [link["bandwidth"] * (link["peers"] if link.get("per_pair") else 1) for link in links]
        self._slowest = speeds.index(min(speeds)) if links else None
        self._rows: dict[int, dict[int, int]] = {}

    def codec(self, src: int, dst: int | None, values: int, cols: int | None = None) -> str:
        link = self._slowest if dst is None else self._between(src, dst)
        if link is None:
            return "none"
        choices = self._choices[link]
        planned = choices[bisect.bisect_right(choices, values, key=lambda c: c["min_values"]) - 1]["codec"]
        # A plan knows nothing of widths. Where filling narrow rows to whole groups takes back
        # what its codec saves, a more precise one is smaller or equal.
        width = values if cols is None else cols
        precise_enough = self._by_error[: self._by_error.index(planned) + 1]
        return _native.canonical(min(precise_enough, key=lambda name: _native.encoded_size(name, 1, width)))

    def _between(self, a: int, b: int) -> int | None:
        if b in self._rows:  # Links are symmetric, so a rank needs little beyond its own row.
            a, b = b, a
        if a not in self._rows:
            self._rows[a] = {peer: i for i, link in enumerate(self._links) for peer in _survey.peers(link, a)}
        return self._rows[a].get(b)


@dataclasses.dataclass
class _Known:
    """What one group has found out for one kind of device."""

    policies: dict[str, Policy] = dataclasses.field(default_factory=dict)
    job: Job | None = None
    save_to: Path | None = None


_known: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Known]] = weakref.WeakKeyDictionary()


def resolve(name: str, group: dist.ProcessGroup, device: torch.device) -> Policy:
    """Returns the policy for a name that starts with auto or fp8. Its first use is collective."""
    name = _channel.spelling(name)
    known = _known.setdefault(group, {}).setdefault(device.type, _Known())
    if name not in known.policies:
        channel = _channel.of(group)
        # Resolving communicates, which would hang if some rank had named a plain codec.
        channel.agree(device, codec=name)
        if name.startswith("fp8"):
            _native.canonical(name)  # Refuse a bad name in the user's own words.
            native = _survey.describe(channel, device, timed=False)["fp8"]
            known.policies[name] = _Fixed(_native.canonical(native + name.removeprefix("fp8")))
        else:
            known.policies[name] = _Planned(_plan(channel, device, known, name))
    return known.policies[name]


def _plan(channel: Channel, device: torch.device, known: _Known, name: str) -> Job:
    kind, colon, limit = name.partition(":")
    if kind != "auto" or (colon and not limit):
        raise ValueError(f"mxcomm: unknown codec {name!r}: write auto, or auto:0.03 for an error limit")
    limit = limit or os.environ.get("MXCOMM_AUTO_MAX_ERROR", "").strip()
    channel.agree(device, max_error=limit)
    if known.job is None:
        path = _plan_file(channel.group)
        known.job = _survey.from_first(channel, device, lambda: _load(path, channel.size))
        if known.job is None:
            known.job, known.save_to = _survey.describe(channel, device, timed=True), path
    job = known.job

    def add_plan() -> Job:
        planned = _survey.topology(f"--max-error={limit}", jobs=[job])
        if known.save_to is not None:
            _save(known.save_to, planned)
        for choice in planned["plans"][-1]["choices"] if planned["links"] else []:
            link = planned["links"][choice["link"]]["class"]
            told = name, link, choice["min_values"], choice["codec"], choice.get("reason", "as saved")
            _log.info("%s: %s link, from %d values: %s (%s)", *told)
        return planned

    known.job = _survey.from_first(channel, device, add_plan)
    return known.job


def _plan_file(group: dist.ProcessGroup) -> Path | None:
    """Gives each group that is not the whole job a file of its own, beside the job's."""
    if not (name := os.environ.get("MXCOMM_AUTO_PLAN")):
        return None
    path, ranks = Path(name), dist.get_process_group_ranks(group)
    if ranks == list(range(dist.get_world_size())):
        return path
    digest = hashlib.sha256(str(ranks).encode()).hexdigest()[:8]
    return path.parent / f"{path.stem}-ranks-{digest}{path.suffix}"


def _load(path: Path | None, size: int) -> Job | None:
    if path is None or not path.exists():
        return None
    job = _survey.topology(str(path.absolute()))
    if len(job["ranks"]) != size:
        raise ValueError(
            f"{path} is a plan for {len(job['ranks'])} ranks, and the group has {size}: delete it"
        )
    return job


def _save(path: Path, job: Job) -> None:
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(job, indent=2) + "\n")
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
