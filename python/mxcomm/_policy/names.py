"""The names of codecs, and of the choices that ranks make together."""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence

from .._native import choices, codec, library, spell

FORWARD, BACKWARD = "mx4:8", "mx4:16"
DELTA = "delta"
"""The lossless codec. `spelling` refuses it, so it serves only the calls that ask `is_delta` first."""


def is_delta(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower() == DELTA


def spelling_or_delta(name: str) -> str:
    return DELTA if is_delta(name) else spelling(name)


def by_job(name: str) -> bool:
    """Says whether a name stands for a choice that the ranks make together."""
    return isinstance(name, str) and name.lstrip().lower().startswith(("auto", "fp8"))


def is_auto(name: str) -> bool:
    return name.startswith("auto")


@functools.lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """Checks a name, and returns it in the form that ranks compare."""
    if not by_job(name):
        return codec.describe(name).name
    choices.check_name(name)
    return _plain(name)


def _plain(name: str) -> str:
    return "".join(name.lower().split())


def spellings(names: Sequence[str]) -> list[str]:
    """Is `spelling` for each name. It leaves the library unloaded, so the process can still fork ranks."""
    if not names or library.is_loaded() or not library.PATH.exists():
        return list(map(spelling, names))
    given = json.dumps([codec.c_name(name).decode() for name in names])
    command = [sys.executable, "-I", "-S", spell.__file__, str(library.PATH)]
    found = json.loads(
        subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout
    )
    if error := next((error for _, error in found if error), ""):
        raise ValueError(f"mxcomm: {error}")
    return [_plain(name) if by_job(name) else spelt for name, (spelt, _) in zip(names, found, strict=True)]


def backward_of(forward: str, backward: str | None) -> str:
    """Pairs the default forward codec with mx4:16, and any other with itself. It checks both names."""
    forward = spelling(forward)
    if backward is not None:
        return spelling(backward)
    return BACKWARD if forward == FORWARD else forward
