"""One rank's part of a job's report, from its ledger."""

import statistics
from typing import Any

from .._compat import reasons
from .._core import changes
from .._observe import arrivals, ledger
from .._observe.ledger import Row
from .._policy import names, network, targets
from . import meter, prediction, store
from .options import Options
from .router import Router


def fetch(block: bool) -> None:
    """Brings in the figures that a GPU holds, for `of_rank`. Only the script's threads may call it."""
    for row in list(ledger.rows.values()):
        row.values.fetch()
        row.clock.collect()
    arrivals.collect(block)


def of_rank(rank: int, router: Router) -> store.Account:
    """Asks no GPU, and may run on any thread."""
    rows = [row for row in list(ledger.rows.values()) if row.ranks and (row.calls or row.clock.has_run)]
    steps, observer, options = router.steps, router.meter.observer, router.options
    observed = observer and observer.usual_step()
    seen = observed["rows"] if observed else {}
    return {
        "rank": rank,
        "ended": False,
        "rows": [
            _of_row(row, options.codec(row.key.target)) | _if_compressed(row, options, seen.get(row))
            for row in rows
        ],
        "domains": {row.device.type: store.label(row.device) for row in rows},
        "notes": list(router.notes),
        "matched": sorted(set(router.patterns.patterns) - router.patterns.unmatched),
        "bases": sum(budget.used(peak=True) for budget in list(changes.budgets.values())),
        "spared": sorted(router.spared),
        "steps": steps.count,
        "step_seconds": statistics.median_low(recent) if (recent := list(steps.recent)) else None,
        "step_history": [[step, seconds, bool(on)] for step, seconds, on in list(steps.history.points)],
        "trial": router.trial_so_far(),
        "observed": observed and {name: observed[name] for name in ("seconds", "waited")},
        "gradients": router.gradient_errors.account(),
    }


def _if_compressed(row: Row, options: Options, seen: dict[str, float] | None) -> dict[str, Any]:
    """Returns what a prediction needs to know."""
    codec, is_observed = options.codec(row.key.target), row.key.reason == reasons.OBSERVED
    return {
        "size": len(row.ranks),
        "would_take": codec,
        "seen": seen and prediction.costs(codec, seen, row.device.type == "cuda"),
        "fast_network": is_observed and network.is_fast(row.device),
    }


def _of_row(row: Row, chosen: str) -> dict[str, Any]:
    lossy = {*targets.CANDIDATES, row.key.codec, chosen} - {"none", names.DELTA}
    codecs = [codec for codec in lossy if not names.by_job(codec)]
    by_peer = zip(row.ranks, row.raw_by_peer, row.saved_by_peer, strict=True)
    # An encoded send is in the totals for the statistics, and by its peer for the report.
    raw, sent = (0, 0) if row.key.call == "send" else (row.raw, row.sent)
    return row.key._asdict() | {
        "device": row.device.type,
        "calls": row.calls,
        "stock": raw * meter.passes(row),
        "stock_between": row.raw_between * meter.passes(row),
        "passes": meter.passes(row),
        "sent": sent,
        "sent_between": row.sent_between,
        "uncached": row.uncached,
        "peers": [[peer, size, size - saved] for peer, size, saved in by_peer if size],
        "seconds": row.clock.seconds(),
        "errors": row.values.errors(codecs),
    }
