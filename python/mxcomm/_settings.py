"""The process's options for all collectives."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that `configure` sets."""

    enabled: bool = True
    warmup: int = 0
    min_bytes: int = 0
    sample_every: int = 100

    def __post_init__(self) -> None:
        if not isinstance(self.enabled, bool):
            raise TypeError(f"mxcomm: enabled must be True or False, not {self.enabled!r}")
        for name in ("warmup", "min_bytes", "sample_every"):
            value = getattr(self, name)
            if type(value) is not int:
                raise TypeError(f"mxcomm: {name} must be an integer, not {value!r}")
            if value < 0:
                raise ValueError(f"mxcomm: {name} must not be negative, but is {value}")

    def compresses(self, earlier_calls: int, nbytes: int) -> bool:
        """Says whether a message of this many bytes, before encoding, is compressed."""
        return self.enabled and earlier_calls >= self.warmup and nbytes >= self.min_bytes


_current = Settings()


def current() -> Settings:
    return _current


def configure(
    *,
    enabled: bool | None = None,
    warmup: int | None = None,
    min_bytes: int | None = None,
    sample_every: int | None = None,
) -> Settings:
    """Changes the options that are given, and returns them all.

    Ranks that differ in any but `sample_every` raise `MismatchError` at their next collective.

    Args:
        enabled: False sends everything uncompressed.
        warmup: how many first calls of each collective, on each group, go uncompressed.
        min_bytes: a message to one peer that is smaller than this, before encoding, goes uncompressed.
        sample_every: `stats` measures the error of one call in this many; 0 measures none.
    """
    global _current
    _current = Settings(
        _current.enabled if enabled is None else enabled,
        _current.warmup if warmup is None else warmup,
        _current.min_bytes if min_bytes is None else min_bytes,
        _current.sample_every if sample_every is None else sample_every,
    )
    return _current
