"""Chooses among the sets of targets that a trial has timed."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Targets = frozenset[str]
STOCK: Targets = frozenset()
FEWEST_TIMES = 2

_LEAST_GAIN = 0.03
_DEVIATION_PER_MAD, _MEDIANS_ERROR = 1.4826, 1.2533  # for normal noise


def candidates(targets: Sequence[str]) -> list[Targets]:
    """Returns all targets, none, each alone, and all but each. Up to three, that is every choice."""
    whole = frozenset(targets)
    singles = [frozenset([target]) for target in targets]
    return list(dict.fromkeys([whole, STOCK, *singles, *(whole - single for single in singles)]))


def judge(times: Mapping[Targets, Sequence[float]], rounds: Callable[[str], bool]) -> dict[str, Any]:
    """Keeps the least that is as fast as the fastest, within the noise. The first set has all targets.

    It uses medians and their deviations, on which a pause to evaluate or to save has no hold.
    """
    whole = next(iter(times), STOCK)
    logs = {each: sorted(map(math.log, own)) for each, own in times.items() if len(own) >= FEWEST_TIMES}
    middle = {each: statistics.median_low(own) for each, own in logs.items()}
    gaps = {each: sorted(abs(value - middle[each]) for value in own)[1:] for each, own in logs.items()}
    pooled = list(itertools.chain(*gaps.values()))

    def is_slower(a: Targets, b: Targets) -> bool:
        # With few times, the noise may well be larger than they show.
        errors = (
            max(map(statistics.median_low, (gaps[x], pooled))) / math.sqrt(len(logs[x])) for x in (a, b)
        )
        noise = (2.5 + 1 / len(pooled)) * _DEVIATION_PER_MAD * _MEDIANS_ERROR * math.hypot(*errors)
        return middle[a] - middle[b] > max(_LEAST_GAIN, noise)

    kept, outcome = STOCK, "too few steps" if whole else "no traffic"
    if whole and STOCK in middle and whole in middle:
        fastest = min(middle, key=middle.__getitem__)
        as_fast = [each for each in middle if not is_slower(each, fastest)]
        kept = min(as_fast, key=lambda each: (sum(map(rounds, each)), len(each), middle[each]))
        outcome = "faster" if kept else "slower" if is_slower(whole, STOCK) else "within the noise"
    seconds = {each: math.exp(value) for each, value in middle.items()}
    return {
        "stock_seconds": seconds.get(STOCK),
        "compressed_seconds": seconds.get(kept or whole) if whole else None,
        "measured": outcome not in ("too few steps", "no traffic"),
        "kept": sorted(kept),
        "outcome": outcome,
        "tried": [{"targets": sorted(x), "seconds": seconds[x], "steps": len(logs[x])} for x in seconds],
    }
