"""Which parameters pass through no codec."""

import fnmatch
from collections.abc import Iterable

_WRAPPERS = ("", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain(name: str) -> str:
    """Returns a parameter's name as it was before the model was compiled, checkpointed or sharded."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class Patterns:
    """Shell-style patterns, each of which may match a whole name or any run of its dotted parts."""

    def __init__(self, patterns: Iterable[str]) -> None:
        given = [patterns] if isinstance(patterns, str) else list(patterns)
        if not all(isinstance(pattern, str) and pattern.strip(". \t") for pattern in given):
            raise ValueError(f"mxcomm: exact takes patterns of names, such as 'lm_head', not {patterns!r}")
        self.patterns = tuple(dict.fromkeys(pattern.strip(". \t") for pattern in given))
        self.unmatched = set(self.patterns)
        self._known: dict[str, bool] = {}

    def match_any(self, names: Iterable[str]) -> bool:
        """Says whether one of a parameter's names matches. It tries all, so that each pattern is seen to."""
        return bool(self.patterns) and any([self.match(name) for name in names])

    def match(self, name: str) -> bool:
        if not self.patterns:
            return False
        if name not in self._known:
            matching = {p for p in self.patterns if fnmatch.fnmatchcase(f".{plain(name)}.", f"*.{p}.*")}
            self.unmatched -= matching
            self._known[name] = bool(matching)
        return self._known[name]
