"""Sizes as users type them."""

import decimal
import re

_UNITS = {"": 1} | {letter: 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)}
MOST = (1 << 63) - 1


def parse(text: str, setting: str) -> int:
    """Returns the bytes of a size such as 64KiB. `setting` names its place in an error."""
    parts = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([kmgt]i?|)b?\s*", text.lower())
    if not parts:
        raise ValueError(f"mxcomm: {setting} takes a size such as 65536, 64KiB or 20GB, not {text!r}")
    return min(int(decimal.Decimal(parts[1]) * _UNITS[parts[2]]), MOST)
