"""Reduces and gathers a framework's buffers of many parameters: the one path of the hooks and of a job.

Each parameter starts a new group, or a large one would wipe out a small neighbour. Those that must stay
exact travel in their own type, in the same messages.
"""

import itertools
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from .._compat import patch
from .._compat.request import Contents, Part
from .._core import prepare
from .._core.call import PreparedCall, Stock
from .._core.group import Group
from .._core.kind import Collective
from .._links.link import Check
from .._native import layout
from .._native.layout import ROWS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, BROADCAST, BUCKET, REDUCE_SCATTER
from .._policy import exact, settings
from .._policy.exact import Patterns
from . import passing

PATTERNS = {
    "all_reduce": BUCKET,
    "reduce_scatter": REDUCE_SCATTER,
    "all_gather": ALL_GATHER,
    "broadcast": BROADCAST,
}


def declared(name: str, pattern: int, codec: str, factor: float, **more: object) -> Collective:
    """All ranks make a framework's calls alike, so they compare each only the first time."""
    return Collective(name, pattern, codec, factor, check=Check.ONCE, **more)  # type: ignore[arg-type]


def call_for(
    group: Group,
    what: Collective,
    contents: Contents,
    patterns: Patterns,
    dst: Tensor,
    src: Tensor,
    stock: Stock | None = None,
) -> PreparedCall | None:
    """Returns the call for a buffer, or None if the whole buffer must stay exact."""
    signature = contents, what, patterns, src.dtype, src.device, src.numel(), settings.version
    if signature not in group.calls:
        shards = _layout_of(group, what, contents, patterns)
        lengths = {sum(part.values for part in share) for share in contents.shares}
        if lengths != {min(dst.numel(), src.numel())}:
            raise patch.MissingError(
                f"mxcomm does not know how PyTorch {torch.__version__} fills the buffers of {what.name}"
            )
        rounds = _is_rounded(contents, what, patterns)
        call = prepare.prepare(group, what, shards, shards, dst, src, stock) if rounds else None
        group.remember(signature, call)
    return group.calls[signature]  # type: ignore[no-any-return]


def observe(group: Group, what: Collective, contents: Contents, patterns: Patterns, src: Tensor) -> None:
    """Shows the statistics a buffer that PyTorch sends, because compression is switched off."""
    shards = _layout_of(group, what, contents, patterns)
    with passing.unobservable:
        prepare.observe(group, what, shards, shards, src)


def _is_rounded(contents: Contents, what: Collective, patterns: Patterns) -> bool:
    parts = [part for share in contents.shares for part in share if part.values and part.names]
    # A frozen parameter may hold codes in place of numbers, as in QLoRA. Some of those look like NaN, whose
    # bits even an exact piece does not keep.
    if what.pattern == ALL_GATHER and any(part.frozen for part in parts):
        return False
    return not all(_is_exact(part, what, patterns) for part in parts)


def _is_exact(part: Part, what: Collective, patterns: Patterns) -> bool:
    """Norms and biases are few and sensitive, so a gather never rounds them."""
    return patterns.match_any(part.names) or (what.pattern == ALL_GATHER and part.dims < 2)


def _layout_of(group: Group, what: Collective, contents: Contents, patterns: Patterns) -> Layout:
    shares = contents.shares
    widths = [[part.values for part in share] for share in shares]
    if what.pattern == BUCKET:  # Under error feedback, a parameter's name decides which ranks own its values.
        keys = [exact.plain(part.names[0]) if what.feedback else "" for part in shares[0]]
        shards = Layout((), SEGMENTS, widths[0], more=[zlib.crc32(key.encode()) for key in keys])
    elif len(shares) == 1:
        shards = Layout((), ROWS, [1] * group.size, 1, sum(widths[0]), widths[0])
        shares = [*shares] * group.size
    else:
        shards = layout.matrices([1] * sum(map(len, widths)), widths)
    flags = {part: _is_exact(part, what, patterns) for share in contents.shares for part in share}
    return shards._replace(exact=_ranges((part.values, flags[part]) for share in shares for part in share))


def _ranges(parts: Iterable[tuple[int, bool]]) -> list[int]:
    """Returns the start and end of each run of the parts that are flagged."""
    bounds: list[int] = []
    start = 0
    for flagged, run in itertools.groupby(parts, lambda part: part[1]):
        end = start + sum(values for values, _ in run)
        if flagged and end > start:
            bounds += start, end
        start = end
    return bounds
