"""A job's report, from its ranks' accounts. docs/jobs.md describes the fields."""

import collections
import json
import math
import os
import shlex
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._compat import reasons
from .._observe import page
from .._observe.ledger import Key
from .._policy import targets

_BYTES = "stock_inside", "stock_between", "sent_inside", "sent_between"
_WORTHWHILE = 0.01  # the least share of a job's bytes
_REPEATED = 1000  # broadcasts. Fewer may be just those with which a model starts out.

# With these, a choice of codec would apply.
_OPEN = ("", reasons.OBSERVED, reasons.NOT_CHOSEN, reasons.ONE_DOMAIN, reasons.AUTO)


def build(
    accounts: Sequence[dict[str, Any]],
    ranks: int,
    observed: bool,
    named: Mapping[str, str],
    exact: Sequence[str],
) -> dict[str, Any]:
    domains = {account["rank"]: account["domains"] for account in accounts}
    parts = collections.defaultdict(list)
    for account in accounts:
        for row in account["rows"]:
            parts[Key(*map(row.get, Key._fields))].append(_placed(row, account["rank"], domains))
    rows = sorted(map(_merged, parts.items()), key=lambda row: (not row["target"], -_bytes(row, "stock")))
    open_targets = {row["target"] for row in rows if row["reason"] in _OPEN}
    open_targets |= {name for account in accounts for name in account["spared"]}
    wanted = [
        target
        for target, codec in (targets.DEFAULTS | dict(named)).items()
        if codec != "none" or target in named
    ]
    matched = {pattern for account in accounts for pattern in account["matched"]}
    notes = list(dict.fromkeys(note for account in accounts for note in account["notes"]))
    if len(accounts) < ranks:
        notes.append(f"only {len(accounts)} of {ranks} ranks had ended; the others count as other hosts")
    return {
        "version": 1,
        "mode": "observe" if observed else "compress",
        "ranks": ranks,
        "total": {field: sum(row[field] for row in rows) for field in _BYTES},
        "traffic": rows,
        "base_bytes": max((account["bases"] for account in accounts), default=0),
        "advice": _advice(rows),
        "unmatched_targets": [target for target in wanted if target not in open_targets],
        "unmatched_patterns": [pattern for pattern in exact if pattern not in matched],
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


def _merged(item: tuple[Key, list[dict[str, Any]]]) -> dict[str, Any]:
    key, rows = item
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
    errors = collections.defaultdict(list)
    for row in rows:
        for codec, error in row["errors"].items():
            errors[codec].append(error)
    order = [*targets.CANDIDATES, key.codec]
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
        if row["target"] and row["target"] != targets.SCRIPT and row["reason"] in _OPEN:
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


def destination(file: str | os.PathLike[str]) -> Path:
    """Checks now what would otherwise fail after the whole job. Only rank 0's host needs the folder."""
    path = Path(file).expanduser().absolute()
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise ValueError(f"mxcomm: the report's name must end in .json or .html, and {str(file)!r} does not")
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"mxcomm: cannot write the report {path}: {error.strerror}") from None
    return path


def save(report: dict[str, Any], path: Path) -> None:
    """The file appears whole or not at all."""
    content = json.dumps(report, indent=2) + "\n" if path.suffix.lower() == ".json" else page.render(report)
    path.parent.mkdir(parents=True, exist_ok=True)  # The script may have cleared its output folder.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_text(content, encoding="utf-8", errors="replace")
        draft.replace(path)
