"""Predicts an observed job's bytes and step time under its codecs. docs/verdict.md describes the model."""

import functools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._native import codec as codecs
from .._policy import names

_VALUES = 1 << 20
_CPU_CALL_SECONDS, _GPU_CALL_SECONDS = 5e-4, 2e-4  # what a compressed call costs beyond PyTorch's
# The bytes of values that an H100 passes in a second: under most codecs, and under delta with pinned bases.
_GPU_RATE, _GPU_DELTA_RATE = 2e12, 35e9


def costs(codec: str, seen: Mapping[str, float], on_gpu: bool) -> dict[str, float]:
    """Adds to a step's figures of one row its encoded bytes, and the seconds of one pass over its values."""
    if codec == names.DELTA:
        passes = seen["bytes"] / _GPU_DELTA_RATE if on_gpu else seen.get("pass_seconds", 0.0)
        return dict(seen) | {"encoded": seen.get("encoded", 0.0), "pass_seconds": passes}
    codec = names.BACKWARD if names.is_auto(codec) else codec
    encoded = seen["values"] * codecs.describe(codec).size(1, _VALUES) / _VALUES
    dtype = torch.float32 if seen["bytes"] > 2 * seen["values"] else torch.bfloat16
    passes = seen["bytes"] / _GPU_RATE if on_gpu else seen["values"] * _seconds_a_value(codec, dtype)
    return dict(seen) | {"encoded": encoded, "pass_seconds": passes}


@functools.cache
def _seconds_a_value(codec: str, dtype: torch.dtype) -> float:
    """Is the mean of an encode and a decode."""
    values = torch.randn(_VALUES, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    coder, best = codecs.Coder(codec, values.shape, dtype, values.device), math.inf
    for _ in range(3):
        began = time.perf_counter()
        coder.decode(coder.encode(values, 0, 0), 0, values)
        best = min(best, time.perf_counter() - began)
    return best / 2 / _VALUES


def shares(row: Mapping[str, Any], parts: Sequence[Mapping[str, Any]]) -> tuple[float, float] | None:
    """Returns the bytes that a merged row would send inside hosts and between them, over its stock bytes."""
    seen, stock = [part["seen"] for part in parts if part["seen"]], row["stock_inside"] + row["stock_between"]
    if not seen or not stock:
        return None
    ratio = sum(each["encoded"] for each in seen) / sum(each["bytes"] for each in seen)
    ranks, between = parts[0]["size"], row["stock_between"] / stock
    if row["call"] not in ("all_reduce", "reduce_scatter", "all_gather") or not between:
        ratio /= parts[0]["passes"]
        return ratio * (1 - between), ratio * between
    # A ring leaves each host once. In two levels, terms and delta's values travel unrounded inside a host.
    hosts, ring = round(ranks * between), (ranks - 1) * parts[0]["passes"]
    gathered = 1.0 if parts[0]["would_take"] == names.DELTA else ratio
    inside = {"all_reduce": (1 + gathered) / 2, "reduce_scatter": 1.0, "all_gather": gathered}[row["call"]]
    return inside * (ranks - hosts) / ring, ratio * (hosts - 1) / ring


def _on_link(part: Mapping[str, Any]) -> float:
    """Returns what is in proportion to the bytes that a step's stock calls of one row put on a link."""
    return float(part["seen"]["bytes"] * part["passes"] * (2 if part["call"] == "all_reduce" else 1))


def link_rates(parts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the best rate on each group's link. Other calls have waited for a peer, or used it badly."""
    rates: dict[str, float] = {}
    for part in parts:
        rates[part["group"]] = max(
            rates.get(part["group"], 0.0), _on_link(part) / (part["seen"]["busy"] or math.inf)
        )
    return rates


def step_ratio(
    step: Mapping[str, float], parts: Sequence[tuple[Mapping[str, Any], float]], rates: Mapping[str, float]
) -> float:
    """Returns one rank's compressed step over its stock step.

    Args:
        parts: its rows that a codec would serve, each with the share of its bytes that would remain.
    """
    busy = sum(part["seen"]["busy"] for part, _ in parts)
    still_busy = sum(share * _on_link(part) / (rates[part["group"]] or math.inf) for part, share in parts)
    # What overlaps with compute now is taken to go on doing so only in proportion, which promises the least.
    saved = min(step["waited"], busy) * (1 - still_busy / (busy or 1))
    return float(1 + (sum(_work(part) for part, _ in parts) - saved) / step["seconds"])


def _work(row: Mapping[str, Any]) -> float:
    """A reduction encodes and decodes all terms. A gather encodes one shard, and decodes all."""
    seen, own = row["seen"], 1 / row["size"]
    passes = {"all_reduce": 3 + own, "all_gather": 1 + own, "broadcast": 1}.get(row["call"], 2)
    on_gpu = row["device"] == "cuda"
    return float(
        passes * seen["pass_seconds"] + seen["calls"] * (_GPU_CALL_SECONDS if on_gpu else _CPU_CALL_SECONDS)
    )
