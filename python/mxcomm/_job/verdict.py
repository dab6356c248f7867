"""Chooses among the sets of targets that a trial has timed."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Targets = frozenset[str]
Turns = Sequence[Sequence[float]]
"""The seconds of each turn's steps."""
STOCK: Targets = frozenset()
FEWEST_TIMES = 2

_LEAST_GAIN, _SIGMAS = 0.03, 2.5
_DEVIATION_PER_MAD, _MEDIANS_ERROR = 1.4826, 1.2533  # for normal noise


def candidates(targets: Sequence[str]) -> list[Targets]:
    """Returns all targets, none, each alone, and all but each. Up to three, that is every choice."""
    whole = frozenset(targets)
    singles = [frozenset([target]) for target in targets]
    return list(dict.fromkeys([whole, STOCK, *singles, *(whole - single for single in singles)]))


class _Times:
    """The logarithms of the times of each set of targets. Pauses have no hold on medians and their gaps."""

    def __init__(self, turns: Mapping[Targets, Turns]) -> None:
        logs = {each: [list(map(math.log, turn)) for turn in own if turn] for each, own in turns.items()}
        self.steps = {each: list(itertools.chain(*own)) for each, own in logs.items()}
        self.steps = {each: own for each, own in self.steps.items() if len(own) >= FEWEST_TIMES}
        self.middle = {each: statistics.median_low(own) for each, own in self.steps.items()}
        self._gaps = {
            x: sorted(abs(step - self.middle[x]) for step in own)[1:] for x, own in self.steps.items()
        }
        self._turns = {
            x: [statistics.median_low(turn) for turn in logs[x] if len(turn) > 1] for x in self.steps
        }

    def is_slower(self, a: Targets, b: Targets) -> bool:
        """Judges by how single steps vary. With few of them, the noise may be larger than they show."""
        pooled = list(itertools.chain(*self._gaps.values()))
        gaps = (
            max(map(statistics.median_low, (self._gaps[x], pooled))) / len(self.steps[x]) ** 0.5
            for x in (a, b)
        )
        noise = (_SIGMAS + 1 / len(pooled)) * _DEVIATION_PER_MAD * _MEDIANS_ERROR * math.hypot(*gaps)
        return self.middle[a] - self.middle[b] > max(_LEAST_GAIN, noise)

    def is_surely_slower(self, a: Targets, b: Targets) -> bool:
        """A cluster can be slow for a whole turn, so this also asks how the turns of one set vary."""
        repeated = [own for own in self._turns.values() if len(own) > 1]
        freedom = sum(len(own) - 1 for own in repeated)
        variance = sum(statistics.variance(own) * (len(own) - 1) for own in repeated) / (freedom or 1)
        error = math.sqrt(sum(variance / max(1, len(self._turns[x])) for x in (a, b)))
        noise = (_SIGMAS + 3 / (freedom or 1)) * error
        return self.is_slower(a, b) and self.middle[a] - self.middle[b] > noise


def judge(turns: Mapping[Targets, Turns], rounds: Callable[[str], bool]) -> dict[str, Any]:
    """Of the sets that beat stock, keeps the least that is as fast as any. The first has all targets."""
    times, whole = _Times(turns), next(iter(turns), STOCK)
    middle, kept, outcome = times.middle, STOCK, "too few steps"
    if whole and STOCK in middle and whole in middle:
        outcome = "slower" if times.is_surely_slower(whole, STOCK) else "within the noise"
        if winners := [each for each in middle if times.is_surely_slower(STOCK, each)]:
            fastest = min(winners, key=middle.__getitem__)
            as_fast = [each for each in winners if not times.is_slower(each, fastest)]
            kept, outcome = min(as_fast, key=lambda x: (sum(map(rounds, x)), len(x), middle[x])), "faster"
    seconds = {each: math.exp(value) for each, value in middle.items()}
    return {
        "stock_seconds": seconds.get(STOCK),
        "compressed_seconds": seconds.get(kept or whole) if whole else None,
        "measured": outcome != "too few steps",
        "kept": sorted(kept),
        "outcome": outcome,
        "tried": [
            {"targets": sorted(x), "seconds": seconds[x], "steps": len(times.steps[x])} for x in seconds
        ],
    }
