"""The process's options for all collectives."""

import dataclasses
import os
from typing import Any

from . import sizes

_ROUTES = "auto", "network", "peer"
_OWN = "sample_every", "domain", "cache", "cache_device"  # Ranks may differ in these.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that `configure` sets."""

    enabled: bool = True
    warmup: int = 0
    min_bytes: int = 0
    sample_every: int = 100
    check: str = "always"
    domain: str = ""
    route: str = ""
    cache: int | None = None
    cache_device: str = "cpu"

    def __post_init__(self) -> None:
        if not isinstance(self.enabled, bool):
            raise TypeError(f"mxcomm: enabled must be True or False, not {self.enabled!r}")
        for name in ("warmup", "min_bytes", "sample_every"):
            value = getattr(self, name)
            if type(value) is not int:
                raise TypeError(f"mxcomm: {name} must be an integer, not {value!r}")
            if value < 0:
                raise ValueError(f"mxcomm: {name} must not be negative, but is {value}")
        if self.check not in ("always", "first"):
            raise ValueError(f"mxcomm: check must be 'always' or 'first', not {self.check!r}")
        if not isinstance(self.domain, str) or "\0" in self.domain:
            raise TypeError(f"mxcomm: domain must be a label such as 'rack 7', not {self.domain!r}")
        if self.route not in ("", *_ROUTES):
            raise ValueError(f"mxcomm: route must be 'auto', 'network' or 'peer', not {self.route!r}")
        if self.cache is not None and (type(self.cache) is not int or not 0 <= self.cache <= sizes.MOST):
            raise ValueError(
                f"mxcomm: cache must be a number of bytes, or such as '20GiB', not {self.cache!r}"
            )
        if self.cache_device not in ("cpu", "cuda"):
            raise ValueError(f"mxcomm: the cache's device must be 'cpu' or 'cuda', not {self.cache_device!r}")

    def compresses(self, earlier_calls: int, nbytes: int) -> bool:
        """Says whether these options compress a message of so many bytes, after so many calls."""
        return self.enabled and earlier_calls >= self.warmup and nbytes >= self.min_bytes


_current = Settings()
version = 0
"""Counts the changes of the settings. A call that was prepared under an earlier version is out of date."""
statements = 0
"""Counts the times that the ranks have stated their domains. One rank's label need not change."""


def current() -> Settings:
    return _current


def route(options: Settings) -> str:
    """Returns the route that the options, or else the environment, ask for."""
    name = options.route or os.environ.get("MXCOMM_ROUTE", "").strip().lower() or "auto"
    if name not in _ROUTES:
        raise ValueError(f"mxcomm: MXCOMM_ROUTE must be auto, network or peer, not {name!r}")
    return name


def domain(options: Settings) -> str:
    """Returns the domain that the options, or else the environment, state. It is "" if neither does."""
    return options.domain.strip() or os.environ.get("MXCOMM_DOMAIN", "")


def cache(options: Settings) -> int | None:
    """Returns the cap on each host's bases that the options, or else the environment, state."""
    text = os.environ.get("MXCOMM_CACHE", "").strip()
    return sizes.parse(text, "MXCOMM_CACHE") if options.cache is None and text else options.cache


def shared(options: Settings) -> dict[str, Any]:
    """Returns the options on which ranks must agree."""
    return {name: value for name, value in vars(options).items() if name not in _OWN}


def configure(
    *,
    enabled: bool | None = None,
    warmup: int | None = None,
    min_bytes: int | None = None,
    sample_every: int | None = None,
    check: str | None = None,
    domain: str | None = None,
    route: str | None = None,
    cache: int | str | None = None,
    cache_device: str | None = None,
) -> Settings:
    """Changes the options that are given, and returns them all.

    Ranks must agree on all but `sample_every`, `domain`, `cache` and `cache_device`.

    Args:
        enabled: False leaves every call to PyTorch.
        warmup: how many first calls of each collective, on each group, go uncompressed.
        min_bytes: a message to one peer that is smaller than this, before encoding, goes uncompressed.
        sample_every: `stats` measures the error of one call in this many; 0 measures none.
        check: "first" drops NCCL's extra collective after the first call of a kind. Ranks that disagree
            later can then hang, as in stock NCCL.
        domain: labels the ranks that a fast link joins; all ranks give one, and the same on all keeps
            reductions flat. With "" it is $MXCOMM_DOMAIN, or else the host or NVLink clique.
        route: with "auto" the ranks of a gloo group share memory on each host, and with "network" they do
            not; a group's first call settles that. "peer" insists on it, and has GPUs of one domain write
            into each other's memory. With "" it is $MXCOMM_ROUTE, or else "auto".
        cache: caps the bases of the codec delta on each host, in bytes or as "20GiB". The default is
            $MXCOMM_CACHE, or else a quarter of the available memory. A group takes its ranks' least.
        cache_device: the bases of GPU tensors lie in pinned host memory with "cpu", and on the GPU with
            "cuda". A change of this or of `cache` drops the bases, and all ranks must make one together.
    """
    global _current, statements, version
    given = {"enabled": enabled, "warmup": warmup, "min_bytes": min_bytes, "sample_every": sample_every}
    more = {"check": check, "domain": domain, "route": route, "cache_device": cache_device}
    given["cache"] = sizes.parse(cache, "cache") if isinstance(cache, str) else cache
    changes: dict[str, Any] = {k: v for k, v in (given | more).items() if v is not None}
    _current = dataclasses.replace(_current, **changes)
    version += bool(changes)
    statements += domain is not None
    return _current
