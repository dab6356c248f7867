"""The ledger by the names of the collectives: their bytes and sampled error."""

import collections
import dataclasses
import operator

from .._native import codec as codecs
from .._native import tensors
from . import ledger, samples, text


@dataclasses.dataclass(frozen=True)
class CollectiveStats:
    """What this process has sent to other ranks through one collective."""

    calls: int
    raw_bytes: int
    """Bytes before encoding, in the tensor's own type."""
    encoded_bytes: int
    rel_error: float | None
    """The mean, over the sampled calls that were compressed, of the error's norm over the signal's."""
    codec: str
    """The latest call's."""
    kernel: str
    between_bytes: int = 0
    """The part of `encoded_bytes` that went to other domains. The rest stayed inside this rank's."""
    stock_between_bytes: int = 0
    """This rank's share of what PyTorch would send between the same domains; for reductions, in a ring."""
    route: str = dataclasses.field(default="", compare=False)
    """The latest call's: "shared memory", "network" for gloo, both, "peer memory", or another "backend"."""
    uncached_bytes: int = 0
    """The part of `raw_bytes` that the codec delta sent whole, for want of a base."""


class Stats(dict[str, CollectiveStats]):
    """Statistics by the name of the collective. It prints as a table."""

    def __str__(self) -> str:
        def sizes(raw: int, encoded: int) -> list[str]:
            return [f"{raw:,}", f"{encoded:,}", f"{raw / encoded:.2f}" if encoded else "-"]

        rows = [["collective", "calls", "raw bytes", "encoded bytes", "ratio", "error", "codec", "kernel"]]
        rows[0].append("route")
        if divided := any(0 < s.between_bytes < s.encoded_bytes for s in self.values()):
            rows[0] += ["inside", "between domains: stock", "ours", "ratio"]
        for name, s in sorted(self.items()):
            error = "-" if s.rel_error is None else f"{s.rel_error:.3f}"
            rows.append(
                [
                    name,
                    f"{s.calls:,}",
                    *sizes(s.raw_bytes, s.encoded_bytes),
                    error,
                    s.codec,
                    s.kernel,
                    s.route,
                ]
            )
            if divided:
                inside = s.encoded_bytes - s.between_bytes
                rows[-1] += [f"{inside:,}", *sizes(s.stock_between_bytes, s.between_bytes)]
        return text.aligned(rows)


def stats(reset: bool = False) -> Stats:
    """Returns this process's bytes and sampled error for each collective, and starts anew if `reset`."""
    by_name = collections.defaultdict(list)
    with ledger.lock:
        for row in list(ledger.rows.values()):
            if row.name and row.totals() != row.reset_at:
                by_name[row.name].append(row)
        result = Stats({name: _merged(rows) for name, rows in by_name.items()})
        for rows in by_name.values() if reset else ():
            for row in rows:
                row.reset_at, row.errors, row.calls_to_sample = row.totals(), samples.Errors(), 0
    return result


def _merged(rows: list[ledger.Row]) -> CollectiveStats:
    since_reset = (map(operator.sub, row.totals(), row.reset_at) for row in rows)
    calls, raw, encoded, between, stock_between, uncached = map(sum, zip(*since_reset, strict=True))
    for row in rows:
        row.errors.collect(block=True)
    sampled = sum(row.errors.count for row in rows)
    error = sum(row.errors.sum for row in rows) / sampled if sampled else None
    _, sent, dtype, route, device = max((*row.latest, row.device) for row in rows if row.latest)
    codec = sent.traffic[0] if dtype in tensors.DTYPES else "raw"
    return CollectiveStats(
        calls, raw, encoded, error, codec, codecs.kernel(device), between, stock_between, route, uncached
    )
