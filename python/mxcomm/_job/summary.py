"""The three answers with which a report opens: what is covered, the step's time, and the cost in quality."""

import collections
import glob
import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from .._compat import reasons
from .._policy import exact, names, targets
from . import prediction
from .options import Options
from .store import Account

Row = dict[str, Any]
_WORST = 5
# From docs/accuracy.md: the error of the averaged gradient, and the final loss over the exact run's.
_TRAINED = [("rot4", 0.13, 0.0009), ("mx4:16", 0.15, 0.0019), ("rot3", 0.25, 0.0037), ("rot2", 0.48, 0.0142)]


def is_served(row: Row, options: Options) -> bool:
    """Says whether a codec serves a row, or would but for --observe or the trial."""
    if row["reason"] != reasons.OBSERVED:
        return row["reason"] in (reasons.TURN, reasons.UNPAID) or (
            not row["reason"] and row["codec"] != "none"
        )
    target = row["target"]
    if (
        row["device"] == "cuda"
        and target in (targets.GRADIENTS, targets.WEIGHTS)
        and target not in options.compress
    ):
        return options.codec(target) != "none" and row["stock_between"] > 0 and not row["fast_network"]
    return options.codec(target) != "none"


def covered(rows: Sequence[Row], options: Options) -> float:
    """Is a share of the bytes between hosts, or of all bytes if there is one host."""
    field = "stock_between" if any(row["stock_between"] for row in rows) else "stock_inside"
    served = sum(row[field] for row in rows if is_served(row, options))
    return float(served / (sum(row[field] for row in rows) or 1))


def step(account: Account, rows: Sequence[Row], options: Options) -> dict[str, Any]:
    """Takes the times of one rank, since the ranks wait for each other."""
    seconds, kept = account["step_seconds"], sorted({r["target"] for r in rows if is_served(r, options)})
    times: dict[str, Any] = {"stock_seconds": None, "compressed_seconds": None, "measured": False, "kept": []}
    if account["trial"] is not None:
        times |= account["trial"]
        if times["outcome"] == "no traffic":
            times["stock_seconds"] = seconds
    elif options.observe or not kept:
        times["stock_seconds"] = seconds
    else:
        times |= {"compressed_seconds": seconds, "kept": kept}
    return times | {"steps": account["steps"], "history": account["step_history"]}


def predict(
    accounts: Sequence[Account], merged: Sequence[tuple[Row, list[Row]]], options: Options
) -> tuple[dict[str, int], float | None]:
    """Returns the bytes that an observed job would send, and its step over the stock one."""
    sent = {"sent_inside": 0, "sent_between": 0}
    by_rank = collections.defaultdict(list)
    for row, parts in merged:
        shares = prediction.shares(row, parts) if is_served(row, options) else None
        stock = row["stock_inside"] + row["stock_between"]
        for field, share in zip(sent, shares or (None, None), strict=True):
            sent[field] += row[field] if share is None else round(share * stock)
        if shares is not None:
            remains = shares[1] * stock / row["stock_between"] if row["stock_between"] else shares[0]
            for part in (part for part in parts if part["seen"]):
                by_rank[part["rank"]].append((part, remains))
    rates = prediction.link_rates(part for parts in by_rank.values() for part, _ in parts)
    # The slowest rank waits least, and its waits are the ones that a codec can shorten.
    ratios = [
        prediction.step_ratio(a["observed"], by_rank[a["rank"]], rates)
        for a in accounts
        if a["rank"] in by_rank
    ]
    return sent, max(ratios, default=None)


def quality(accounts: Sequence[Account], rows: Sequence[Row], options: Options) -> dict[str, Any]:
    by_step = _added([{step: rest for step, *rest in each["gradients"]["steps"]} for each in accounts])
    by_name = _added([each["gradients"]["parameters"] for each in accounts])
    by_name = {exact.plain(name): error for name, error in by_name.items()}
    error = statistics.fmean(by_step.values()) if by_step else None
    measured, others = error is not None, dict[str, float | None]()
    for row in rows:
        codec = options.codec(row["target"]) if row["reason"] == reasons.OBSERVED else row["codec"]
        if not is_served(row, options) or codec in ("none", names.DELTA):
            continue
        once = row["errors"].get(codec)
        if row["target"] != targets.GRADIENTS or not (measured or (options.observe and once is not None)):
            others[row["target"]] = max(filter(None, [once, others.get(row["target"])]), default=once)
        elif not measured:  # An all-reduce rounds twice.
            error = max(error or 0.0, once * math.sqrt(2 if row["call"] == "all_reduce" else 1))
    worst = sorted(
        (name for name in by_name if name and by_name[name]), key=by_name.__getitem__, reverse=True
    )
    return {
        "gradient_error": error,
        "measured": measured,
        "worst": [
            {"name": name, "error": by_name[name], "option": f"--exact {shlex.quote(glob.escape(name))}"}
            for name in worst[:_WORST]
        ],
        "rounded": others,
        "trained_at": [{"codec": codec, "error": at, "loss_increase": more} for codec, at, more in _TRAINED],
        "history": [[step, by_step[step]] for step in sorted(by_step)],
    }


def _added(ranks: Sequence[Mapping[Any, Sequence[float]]]) -> dict[Any, float]:
    """Takes each rank's squares of an error and of a gradient, and returns relative errors."""
    errors, sizes = (collections.defaultdict[Any, float](float) for _ in range(2))
    for own in ranks:
        for key, (error, size) in own.items():
            errors[key] += error
            sizes[key] += size
    return {key: math.sqrt(errors[key] / size) for key, size in sizes.items() if size}
