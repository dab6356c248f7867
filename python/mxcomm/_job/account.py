"""One rank's part of a job's report, from its ledger."""

from typing import Any

from .._core import changes
from .._observe import ledger
from .._observe.ledger import Row
from .._policy import names, targets
from . import meter, store
from .router import Router


def of_rank(rank: int, router: Router, asks_gpu: bool) -> store.Account:
    """After a failure the GPU may never answer, so without `asks_gpu` its times and samples are left out."""
    rows = [row for row in list(ledger.rows.values()) if row.ranks and (row.calls or row.clock.has_run)]
    return {
        "rank": rank,
        "rows": [_of_row(row, asks_gpu or row.device.type != "cuda") for row in rows],
        "domains": {row.device.type: store.label(row.device) for row in rows},
        "notes": router.notes,
        "matched": sorted(set(router.patterns.patterns) - router.patterns.unmatched),
        "bases": sum(budget.used(peak=True) for budget in changes.budgets.values()),
        "spared": sorted(router.spared),
    }


def _of_row(row: Row, readable: bool) -> dict[str, Any]:
    lossy = {*targets.CANDIDATES, row.key.codec} - {"none", names.DELTA}
    codecs = [codec for codec in lossy if not names.by_job(codec)]
    by_peer = zip(row.ranks, row.raw_by_peer, row.saved_by_peer, strict=True)
    # An encoded send is in the totals for the statistics, and by its peer for the report.
    raw, sent = (0, 0) if row.key.call == "send" else (row.raw, row.sent)
    return row.key._asdict() | {
        "device": row.device.type,
        "calls": row.calls,
        "stock": raw * meter.passes(row),
        "stock_between": row.raw_between * meter.passes(row),
        "sent": sent,
        "sent_between": row.sent_between,
        "uncached": row.uncached,
        "peers": [[peer, size, size - saved] for peer, size, saved in by_peer if size],
        "seconds": row.clock.seconds(readable),
        "errors": row.values.errors(codecs) if readable else {},
    }
