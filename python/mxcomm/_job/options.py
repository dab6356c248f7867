"""The options of an unchanged job, from the command line, the environment or `install`."""

import argparse
import dataclasses
import difflib
import json
import os
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from .._policy import names, settings, sizes, targets
from .._policy.exact import Patterns
from . import destination

VARIABLE = "MXCOMM_OPTIONS"
_TRIAL_STEPS, _FEWEST_TRIAL_STEPS, _MOST_TRIAL_STEPS = 48, 6, 100_000
_REPORT_EVERY, _SHORTEST_INTERVAL = 120.0, 0.1  # seconds


@dataclasses.dataclass(frozen=True)
class Options:
    compress: dict[str, str]
    """Only the targets that were named."""
    exact: tuple[str, ...]
    min_bytes: int
    observe: bool
    report: Path | None
    cache: int | None
    cache_device: str | None
    trial_steps: int | None
    """Is None if there is no trial."""
    report_every: float

    def codec(self, target: str) -> str:
        return self.compress.get(target) or targets.DEFAULTS.get(target, "none")

    def rounds(self, target: str) -> bool:
        return self.codec(target) not in ("none", names.DELTA)

    def rounds_weights(self) -> bool:
        return not self.observe and self.rounds(targets.WEIGHTS)

    def functions(self) -> set[str]:
        """Returns the names that follow an "@"."""
        return {target[1:] for target in self.compress if target.startswith("@")}

    def codecs_of_sends(self) -> list[str]:
        """Returns the codecs of the targets that can be a pipeline's."""
        named = (c for t, c in self.compress.items() if t not in targets.DEFAULTS and not t.startswith("@"))
        return [codec for codec in named if codec != "none" and not names.is_auto(codec) and not self.observe]

    def words(self) -> str:
        """Returns the options as $MXCOMM_OPTIONS takes them."""
        words = [f"--compress={target}={codec}" for target, codec in self.compress.items()]
        words += [*(f"--exact={pattern}" for pattern in self.exact), *["--observe"] * self.observe]
        rest = {
            "min-bytes": self.min_bytes,
            "report": self.report,
            "cache": self.cache,
            "cache-device": self.cache_device,
            "trial-steps": self.trial_steps,
            "report-every": self.report_every,
        }
        return shlex.join(
            [*words, *(f"--{name}={value}" for name, value in rest.items() if value is not None)]
        )

    def keeping(self, kept: Collection[str], unnamed: Collection[str]) -> str:
        """Returns the options that compress only some targets, with no trial.

        Args:
            unnamed: are the targets that naming would compress on more groups than now.
        """
        chosen = {target: self.codec(target) for target in kept if target not in unnamed}
        for target in *targets.DEFAULTS, *self.compress:
            if target not in kept and (self.codec(target) != "none" or target in self.compress):
                chosen[target] = "none"
            elif target in self.compress:
                chosen[target] = self.compress[target]
        # On a mesh dimension, `none` would also switch off its gradients and weights.
        left_out = self.compress.keys() - targets.DEFAULTS.keys() - set(kept)
        pairs = [
            f"{t}={codec}" for t, codec in chosen.items() if t not in left_out or self.codec(t) == "none"
        ]
        words = ["--compress", ",".join(pairs)] if pairs else []
        words += [word for pattern in self.exact for word in ("--exact", pattern)]
        rest = {"cache": self.cache, "cache-device": self.cache_device}
        rest["min-bytes"] = None if self.min_bytes == targets.MIN_BYTES else self.min_bytes
        return shlex.join(
            [*words, *(f"--{name}={value}" for name, value in rest.items() if value is not None)]
        )

    def shared(self) -> str:
        """Returns what decides the traffic, on which all ranks must agree."""
        words = [f"--compress {target}={codec}" for target, codec in sorted(self.compress.items())]
        words += [f"--exact {json.dumps(pattern)}" for pattern in sorted(self.exact)]
        words += [f"--trial-steps {self.trial_steps}"] if self.trial_steps else []
        return "--observe" if self.observe else " ".join([*words, f"--min-bytes {self.min_bytes}"])


class Parser(argparse.ArgumentParser):
    def __init__(self, **more: Any) -> None:
        super().__init__(prog="python -m mxcomm", allow_abbrev=False, **more)
        defaults = ", ".join(f"{target}={codec}" for target, codec in targets.DEFAULTS.items())
        self.add_argument(
            "--compress",
            action="append",
            default=[],
            metavar="TARGET=CODEC",
            help=f"a target is a mesh dimension's name, @FUNCTION, or one of these: {defaults}",
        )
        self.add_argument(
            "--exact",
            action="append",
            default=[],
            metavar="PATTERN",
            help="parameters that are never rounded",
        )
        self.add_argument(
            "--min-bytes", metavar="SIZE", help="a smaller reduction, gather or send is exact (default 64KiB)"
        )
        self.add_argument(
            "--cache", metavar="SIZE", help="memory on each host for delta's bases (default a quarter of it)"
        )
        self.add_argument(
            "--cache-device",
            metavar="DEVICE",
            help="where the bases of GPU tensors lie: cpu (default) or cuda",
        )
        self.add_argument(
            "--trial", action="store_true", help="time stock and compressed steps, and keep what pays"
        )
        self.add_argument(
            "--trial-steps", type=int, metavar="N", help=f"a trial of so many steps (default {_TRIAL_STEPS})"
        )
        self.add_argument("--observe", action="store_true", help="change nothing, and predict the gain")
        self.add_argument("--report", metavar="FILE", help="also write the report, as .json or .html")
        self.add_argument(
            "--report-every",
            type=float,
            metavar="SECONDS",
            help=f"how often that file is rewritten (default {_REPORT_EVERY:g})",
        )

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"mxcomm: {message}\n{self.format_usage().strip()}")


def arguments(parsed: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments for `install`."""
    compress = {}
    for choice in filter(str.strip, ",".join(parsed.compress).split(",")):
        target, equals, codec = choice.partition("=")
        if not equals:
            raise ValueError(f"mxcomm: --compress takes TARGET=CODEC, such as tp=int8:128, not {choice!r}")
        compress[_target(target)] = codec
    plain = "exact", "observe", "report", "cache_device", "trial", "trial_steps", "report_every"
    rest = {name: getattr(parsed, name) for name in plain}
    given = {"min_bytes": _size(parsed.min_bytes, "--min-bytes"), "cache": _size(parsed.cache, "--cache")}
    return rest | given | {"compress": compress}


def resolve(
    compress: Mapping[str, str] | None,
    observe: bool,
    report: str | os.PathLike[str] | None,
    exact: Iterable[str],
    min_bytes: int | None,
    cache: int | str | None = None,
    cache_device: str | None = None,
    trial: bool = False,
    trial_steps: int | None = None,
    report_every: float | None = None,
) -> Options:
    """Checks the options, and adds those of the environment that they leave open."""
    try:
        base = arguments(Parser(add_help=False).parse_args(shlex.split(os.environ.get(VARIABLE, ""))))
        codecs = _codecs(base["compress"])
    except ValueError as error:
        raise ValueError(f"mxcomm: in {VARIABLE}: {str(error).removeprefix('mxcomm: ')}") from None
    if not isinstance(compress, Mapping | None):
        raise TypeError(f"mxcomm: compress is a mapping such as {{'tp': 'int8:128'}}, not {compress!r}")
    for name, switch in ("observe", observe), ("trial", trial):
        if not isinstance(switch, bool):
            raise TypeError(f"mxcomm: {name} must be True or False, not {switch!r}")
    size = next(size for size in (min_bytes, base["min_bytes"], targets.MIN_BYTES) if size is not None)
    if type(size) is not int or size < 0:
        raise ValueError(f"mxcomm: min_bytes must be a number of bytes, not {size!r}")
    patterns = Patterns([*base["exact"], *Patterns(exact).patterns]).patterns
    file = base["report"] if report is None else report
    path = None if file is None else destination.checked(file)
    cache = base["cache"] if cache is None else cache
    cache = _size(cache, "cache") if isinstance(cache, str) else cache
    place = base["cache_device"] if cache_device is None else cache_device
    place = place.strip().lower() if isinstance(place, str) else place
    settings.cache(
        settings.Settings(cache=cache, cache_device="cpu" if place is None else place)
    )  # checks them
    codecs |= _codecs(compress or {})
    observe = observe or base["observe"]
    length = _trial_length(
        trial or base["trial"], base["trial_steps"] if trial_steps is None else trial_steps
    )
    every = _interval(base["report_every"] if report_every is None else report_every)
    return Options(codecs, patterns, size, observe, path, cache, place, None if observe else length, every)


def _trial_length(trial: bool, steps: int | None) -> int | None:
    if steps is None:
        return _TRIAL_STEPS if trial else None
    if type(steps) is not int or not _FEWEST_TRIAL_STEPS <= steps <= _MOST_TRIAL_STEPS:
        limits = f"from {_FEWEST_TRIAL_STEPS} to {_MOST_TRIAL_STEPS:,}"
        raise ValueError(f"mxcomm: --trial-steps takes a number of steps {limits}, not {steps!r}")
    return steps


def _interval(seconds: float | None) -> float:
    if seconds is None:
        return _REPORT_EVERY
    if type(seconds) not in (int, float) or not seconds >= _SHORTEST_INTERVAL:
        raise ValueError(
            f"mxcomm: --report-every takes {_SHORTEST_INTERVAL} seconds or more, not {seconds!r}"
        )
    return float(seconds)


def _codecs(compress: Mapping[str, str]) -> dict[str, str]:
    given = dict(zip(map(_target, compress), compress.values(), strict=True))
    gathers = [
        target for target in given if target in (targets.WEIGHTS, targets.BROADCASTS) or target[0] == "@"
    ]
    codecs = {target: names.DELTA for target in gathers if names.is_delta(given[target])}
    others = {target: codec for target, codec in given.items() if target not in codecs}
    codecs |= zip(others, names.spellings(list(others.values())), strict=True)
    if (codec := codecs.get(targets.BROADCASTS, "none")) not in ("none", names.DELTA):
        raise ValueError(f"mxcomm: broadcasts are exact, and take the codec delta or none, not {codec}")
    for target in (name for name in codecs if name not in targets.DEFAULTS and name[0] != "@"):
        for close in difflib.get_close_matches(target, targets.DEFAULTS, 1, 0.6):
            warnings.warn(
                f"mxcomm takes {target!r} for a mesh dimension. Did you mean {close}?", stacklevel=2
            )
    return codecs


def _target(name: str) -> str:
    if not isinstance(name, str) or not name.strip():
        valid = ", ".join(targets.DEFAULTS)
        raise ValueError(f"mxcomm: a target is {valid} or a mesh dimension's name, not {name!r}")
    if name.strip().startswith("@"):
        function = name.strip()[1:].strip().removesuffix("()")
        if not all(part.strip("<>").isidentifier() for part in function.split(".")):
            raise ValueError(f"mxcomm: @ takes a function's name, as in @outer_step, not {name!r}")
        return f"@{function}"
    fixed = name.strip().lower().replace("-", "_")
    return fixed if fixed in targets.DEFAULTS else name.strip()


def _size(text: str | None, setting: str) -> int | None:
    return None if text is None else sizes.parse(text, setting)
