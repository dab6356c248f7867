"""A job's report, from its ranks' accounts. docs/verdict.md describes the fields."""

import collections
import json
import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._compat import reasons
from .._observe import page
from .._observe.ledger import Key
from .._policy import targets
from . import destination, summary
from .options import Options

_BYTES = "stock_inside", "stock_between", "sent_inside", "sent_between"
_WORTHWHILE = 0.01  # the least share of a job's bytes
_REPEATED = 1000  # broadcasts. Fewer may be just those with which a model starts out.

# With these, a choice of codec would apply.
_OPEN = ("", reasons.OBSERVED, reasons.NOT_CHOSEN, reasons.ONE_DOMAIN, reasons.AUTO)
# With these, a target has matched traffic too, but no codec is to be advised.
_SETTLED = reasons.FAST_NETWORK, reasons.TURN, reasons.UNPAID


def build(accounts: Sequence[dict[str, Any]], ranks: int, options: Options, finished: bool) -> dict[str, Any]:
    named = options.compress
    domains = {account["rank"]: account["domains"] for account in accounts}
    parts = collections.defaultdict(list)
    for account in accounts:
        for row in account["rows"]:
            parts[Key(*map(row.get, Key._fields))].append(_placed(row, account["rank"], domains))
    merged = [(_merged(key, own), own) for key, own in parts.items()]
    rows = sorted((row for row, _ in merged), key=lambda row: (not row["target"], -_bytes(row, "stock")))
    open_targets = {row["target"] for row in rows if row["reason"] in (*_OPEN, *_SETTLED)}
    open_targets |= {name for account in accounts for name in account["spared"]}
    wanted = [
        target for target, codec in (targets.DEFAULTS | named).items() if codec != "none" or target in named
    ]
    matched = {pattern for account in accounts for pattern in account["matched"]}
    notes = list(dict.fromkeys(note for account in accounts for note in account["notes"]))
    if (present := sum(account["ended"] or not finished for account in accounts)) < ranks:
        missing = "count as other hosts" if len(accounts) < ranks else "count with earlier figures"
        notes.append(
            f"only {present} of {ranks} ranks had {'ended' if finished else 'answered'}; the others {missing}"
        )
    step, predicted = summary.step(accounts[0], rows, options), None
    if options.observe:
        predicted, ratio = summary.predict(accounts, merged, options)
        step["compressed_seconds"] = ratio and step["stock_seconds"] and ratio * step["stock_seconds"]
    return {
        "version": 1,
        "mode": "observe" if options.observe else "trial" if options.trial_steps else "compress",
        "finished": finished,
        "ranks": ranks,
        "covered": summary.covered(rows, options),
        "step": step,
        "quality": summary.quality(accounts, rows, options),
        "predicted": predicted,
        "total": {field: sum(row[field] for row in rows) for field in _BYTES},
        "traffic": rows,
        "base_bytes": max((account["bases"] for account in accounts), default=0),
        "advice": [step["options"]] if step.get("options") else [] if options.trial_steps else _advice(rows),
        "unmatched_targets": [target for target in wanted if target not in open_targets],
        "unmatched_patterns": [pattern for pattern in options.exact if pattern not in matched],
        "notes": notes,
    }


def _placed(row: dict[str, Any], rank: int, domains: Mapping[int, Mapping[str, str]]) -> dict[str, Any]:
    """Adds the bytes that a rank knew only by peer."""
    row, home = row | {"rank": rank}, domains[rank][row["device"]]
    for peer, stock, sent in row["peers"]:
        between = domains.get(peer, {}).get(row["device"]) != home
        for field, count in ("stock", stock), ("sent", sent):
            row[field] += count
            row[f"{field}_between"] += count * between
    return row


def _merged(key: Key, rows: list[dict[str, Any]]) -> dict[str, Any]:
    calls: collections.Counter[int] = collections.Counter()
    times: dict[int, float] = collections.defaultdict(float)
    for row in rows:  # A rank has several if it is in several groups of one name and size.
        calls[row["rank"]] += row["calls"]
        if row["seconds"] is not None:
            times[row["rank"]] += row["seconds"]
    merged: dict[str, Any] = key._asdict() | {"device": rows[0]["device"], "calls": max(calls.values())}
    for kind in "stock", "sent":
        whole, between = (sum(row[field] for row in rows) for field in (kind, f"{kind}_between"))
        merged |= {f"{kind}_inside": max(0, whole - between), f"{kind}_between": between}
    merged["option"] = _option(key)
    merged["uncached"] = sum(row["uncached"] for row in rows)
    merged["gloo_doubles"] = rows[0]["passes"] > 1
    merged["fast_network"] = key.reason == reasons.FAST_NETWORK or all(row["fast_network"] for row in rows)
    errors = collections.defaultdict(list)
    for row in () if key.reason in (reasons.TURN, reasons.UNPAID) else rows:  # Those would repeat a row.
        for codec, error in row["errors"].items():
            errors[codec].append(error)
    order = [*targets.CANDIDATES, key.codec, rows[0]["would_take"]]
    means = {codec: statistics.fmean(errors[codec]) for codec in order if codec in errors}
    finite = {codec: error for codec, error in means.items() if math.isfinite(error)}
    return merged | {"seconds": statistics.fmean(times.values()) if times else None, "errors": finite}


def _option(key: Key) -> str:
    """Returns an option for a function's traffic. Nothing is known of that, so its codec is a fine one."""
    codec = "delta" if key.call == "all_gather" else "int8:128"
    return f"--compress {shlex.quote(f'@{key.function}={codec}')}" if key.function else ""


def _bytes(row: dict[str, Any], kind: str) -> int:
    return int(row[f"{kind}_inside"] + row[f"{kind}_between"])


def _advice(rows: list[dict[str, Any]]) -> list[str]:
    """Advises a codec for the targets that have a share of the slow bytes, and no other."""
    one_domain = not any(row["stock_between"] for row in rows)

    def slow(row: dict[str, Any]) -> int:
        return _bytes(row, "stock") if one_domain and row["device"] == "cpu" else row["stock_between"]

    by_target = collections.defaultdict(list)
    for row in rows:
        if (
            row["target"]
            and row["target"] != targets.SCRIPT
            and row["reason"] in _OPEN
            and not row["fast_network"]
        ):
            by_target[row["target"]].append(row)
    advice = []
    for target, own in by_target.items():
        sampled = [row["errors"] for row in own if row["errors"]]
        worst = {
            codec: max(errors.get(codec, math.inf) for errors in sampled) for codec in (sampled or [{}])[0]
        }
        pays = sum(map(slow, own)) > _WORTHWHILE * sum(map(slow, rows))
        if target == targets.BROADCASTS and max(row["calls"] for row in own) < _REPEATED:
            pays = False
        codec = targets.advise(target, worst) if pays else "none"
        # Naming a default would also compress the target's groups inside a domain.
        partly = any(row["device"] == "cuda" and not row["stock_between"] for row in own)
        if codec != targets.DEFAULTS.get(target, "none") or (codec != "none" and not partly):
            advice.append(f"--compress {shlex.quote(f'{target}={codec}')}")
    return advice


def save(report: dict[str, Any], path: Path) -> None:
    is_json = path.suffix.lower() == ".json"
    destination.write(path, json.dumps(report, indent=2) + "\n" if is_json else page.render(report))
