"""The names of codecs, and of the choices that ranks make together."""

import functools

from .._native import choices, codec

FORWARD, BACKWARD = "mx4:8", "mx4:16"


def by_job(name: str) -> bool:
    """Says whether a name stands for a choice that the ranks make together."""
    return isinstance(name, str) and name.lstrip().lower().startswith(("auto", "fp8"))


@functools.lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """Checks a name, and returns it in the form that ranks compare."""
    if not by_job(name):
        return codec.describe(name).name
    choices.check_name(name)
    return "".join(name.lower().split())


def backward_of(forward: str, backward: str | None) -> str:
    """Pairs the default forward codec with mx4:16, and any other with itself. It checks both names."""
    forward = spelling(forward)
    if backward is not None:
        return spelling(backward)
    return BACKWARD if forward == FORWARD else forward
