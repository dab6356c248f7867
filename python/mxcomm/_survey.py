"""Describes a process group to the mxcomm command, which probes the hardware and plans.

Only the timing happens here, since it must use the group's own backend and this process's GPU context.
"""

import contextlib
import importlib.metadata
import json
import math
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _native
from ._channel import Channel

T = TypeVar("T")
Job = dict[str, Any]
"""A topology file."""

# A timed exchange grows until it lasts this long, which a shaper's burst cannot flatter.
_LONG_ENOUGH = 0.1
_FEWEST_BYTES, _MOST_BYTES = 256 << 10, 32 << 20


def topology(*arguments: str, jobs: list[Job] | None = None) -> Job:
    """Runs `mxcomm topology`, on `jobs` if given."""
    command = [_command(), "topology", "--json", *arguments, *(["-"] if jobs else [])]
    text = "".join(json.dumps(job) for job in jobs or [])
    # A wedged driver can hang the probe, and the other ranks are waiting.
    done = subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", errors="replace", timeout=120
    )
    if done.returncode:
        raise RuntimeError(
            done.stderr.strip().removeprefix("mxcomm: ") or f"{command} ended with {done.returncode}"
        )
    job: Job = json.loads(done.stdout)
    return job


def _command() -> str:
    """Prefers the command that came with this package, as its folder need not be on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("mxcomm") or []:
            if file.parts[-2:] == ("bin", "mxcomm") and Path(file.locate()).is_file():
                return str(file.locate())
    if path := shutil.which("mxcomm"):
        return path
    raise RuntimeError("auto and fp8 need the mxcomm command on PATH; `pip install .` installs it")


def gather(channel: Channel, device: torch.device, work: Callable[[], T]) -> list[T]:
    """Returns every rank's result of `work`. If it fails on one, all raise, so that none waits."""
    outcome: tuple[str | None, T | None]
    try:
        outcome = None, work()
    except Exception as error:
        outcome = str(error) or repr(error), None
    outcomes: list[Any] = [None] * channel.size
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(outcomes, outcome, channel.group)
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"mxcomm: choosing a codec failed on rank {rank}: {failure}")
    return [result for _, result in outcomes]


def from_first(channel: Channel, device: torch.device, work: Callable[[], T]) -> T:
    """Returns, on every rank, what `work` gives on rank 0."""
    results: list[Any] = gather(channel, device, work if channel.rank == 0 else lambda: None)
    first: T = results[0]
    return first


def describe(channel: Channel, device: torch.device, *, timed: bool) -> Job:
    """Returns the group's topology, the same on all ranks; if `timed`, with its speeds."""
    place = "cpu"
    if device.type == "cuda" and channel.backend(device) != "gloo":  # gloo sends from host memory
        place = f"{'hip' if torch.version.hip else 'cuda'}:{device.index}"
    parts = gather(channel, device, lambda: topology(f"--part={place}"))
    if timed:
        codecs = parts[channel.rank]["codecs"]
        speeds = gather(channel, device, lambda: _time_codecs(codecs, device))
        parts = [part | {"codecs": timings} for part, timings in zip(parts, speeds, strict=True)]
    job = from_first(channel, device, lambda: topology(jobs=parts))
    job.pop("plans", None)
    for link in job["links"] if timed else []:
        # A NIC's speed is only a ceiling: shapers, switches and TCP take their part.
        if not link["bandwidth"] or link["class"] == "network":
            link |= _time_link(channel, device, peers(link, channel.rank), link["peers"])
    return job


def peers(link: Job, rank: int) -> set[int]:
    """Returns the ranks that a link joins to `rank`."""
    found: set[int] = set()
    for pair in link["pairs"]:
        for ours, theirs in pair, pair[::-1]:
            if any(rank in span for span in _spans(ours)):
                found.update(*_spans(theirs))
    return found - {rank}


def _spans(text: str) -> Iterator[range]:
    for item in text.split(","):
        first, _, last = item.partition("-")
        yield range(int(first), int(last or first) + 1)


def _seconds(device: torch.device, work: Callable[..., object], *arguments: object, times: int = 1) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(times):
        work(*arguments)
    return (now() - start) / times


def _time_codecs(codecs: list[Job], device: torch.device) -> list[Job]:
    """Compares the codecs by their best times, and slows all alike to the pace of the whole run."""
    values, times, rounds = (1 << 24, 8, 3) if device.type == "cuda" else (1 << 19, 1, 12)
    generator = torch.Generator(device).manual_seed(0)
    src = torch.randn(values, generator=generator, dtype=torch.float32, device=device)
    dst, buffer = torch.empty_like(src), torch.empty(4 * values, dtype=torch.uint8, device=device)
    pieces = [_native.Piece(0, 1, values, values)]

    def both_ways(codec: str) -> list[float]:
        data = buffer[: _native.encoded_size(codec, 1, values)]
        return [
            _seconds(device, _native.encode_pieces, codec, src, pieces, data, times=times),
            _seconds(device, _native.decode_pieces, codec, dst, data, pieces, times=times),
        ]

    runs = [[both_ways(codec["name"]) for codec in codecs] for _ in range(1 + rounds)]
    seconds = torch.tensor(runs[1:], dtype=torch.float64, device="cpu")  # The first touches fresh memory.
    best = seconds.amin(0)
    speeds = 4 * values / (best * seconds.sum() / (rounds * best.sum()))
    return [
        codec | {"encode": _rounded(encode), "decode": _rounded(decode)}
        for codec, (encode, decode) in zip(codecs, speeds.tolist(), strict=True)
    ]


def _rounded(measurement: float) -> float:
    return float(f"{measurement:.3g}")


def _time_link(channel: Channel, device: torch.device, ours: set[int], most_peers: int) -> Job:
    """Times exchanges over one link, among all its pairs at once."""
    src, dst = torch.zeros(2, _MOST_BYTES, dtype=torch.uint8, device=device)

    def fastest(tries: int, size: int) -> float:
        splits, total = [size * (rank in ours) for rank in range(channel.size)], size * len(ours)

        def exchange() -> None:
            dist.all_to_all_single(dst[:total], src[:total], splits, splits, channel.group)

        best = math.inf
        for _ in range(tries):
            slowest = torch.tensor([_seconds(device, exchange)], dtype=torch.float64, device=device)
            dist.all_reduce(slowest, dist.ReduceOp.MAX, channel.group)
            best = min(best, float(slowest))
        return best

    latency = fastest(16, 4)
    size, most = _FEWEST_BYTES // most_peers, _MOST_BYTES // most_peers
    while (took := fastest(2, size)) < latency + _LONG_ENOUGH and size < most:
        size = min(most, int(size * min(16, max(2, 1.25 * _LONG_ENOUGH / took))))
    bandwidth = size * most_peers / max(took - latency, took / 2)
    return {
        "bandwidth": _rounded(bandwidth),
        "per_pair": False,
        "latency": _rounded(latency),
        "measured": True,
    }
