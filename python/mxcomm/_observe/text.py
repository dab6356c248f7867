"""A job's report in words and tables, for a terminal and for the page."""

from typing import Any

from . import opening

Table = list[list[str]]
"""The first row is the head."""


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def size(count: int) -> str:
    unit, name = next(
        (u for u in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u[0]), (1, "B")
    )
    return f"{count / unit:.{1 if unit > 1 else 0}f} {name}"


def label(row: dict[str, Any]) -> str:
    return f"{row['target'] or 'no target'}: {row['call']} on {row['group']}"


def headline(report: dict[str, Any]) -> str:
    total, parts = report["total"], []
    for place, words in ("between", "between hosts"), ("inside", "inside hosts"):
        stock, sent = total[f"stock_{place}"], total[f"sent_{place}"]
        saving = (
            f" in place of {size(stock)} (stock / sent = {stock / sent:.2f})"
            if sent and sent != stock
            else ""
        )
        parts.append(f"{size(sent)} {words}{saving}")
    verb = "were observed, and nothing was changed. They sent" if report["mode"] == "observe" else "sent"
    sentence = f"{report['ranks']} ranks {verb} {parts[0]}, and {parts[1]}."
    if report["predicted"] and report["covered"]:
        between, inside = (size(report["predicted"][f"sent_{place}"]) for place in ("between", "inside"))
        sentence += f" Predicted with compression: {between} and {inside}."
    return sentence if report["finished"] else f"So far, {sentence}"


def tables(report: dict[str, Any]) -> dict[str, Table]:
    """Returns the tables that have rows, by their titles."""
    rows, saves = report["traffic"], report["mode"] != "observe"

    def amounts(row: dict[str, Any]) -> list[str]:
        seconds = "-" if row["seconds"] is None else f"{row['seconds']:.2f} s"
        sizes = size(row["sent_inside"]), size(row["sent_between"])
        return [row["group"], row["call"], f"{row['calls']:,}", *sizes, seconds]

    def saving(row: dict[str, Any]) -> list[str]:
        place = "between" if row["sent_between"] else "inside"
        stock, sent = row[f"stock_{place}"], row[f"sent_{place}"]
        mark = " *" if row["gloo_doubles"] and sent != stock else ""
        return [f"{stock / sent:.2f}{mark}" if sent else "-"] * saves

    head = ["group (ranks)", "call", "calls", "inside hosts", "between hosts", "time"]
    sampled = [row for row in rows if row["errors"]]
    codecs = list(dict.fromkeys(codec for row in sampled for codec in row["errors"]))
    all_tables = {
        "The trial's steps": [["compressed", "median step", "steps timed"]]
        + [
            [", ".join(each["targets"]) or "nothing", opening.duration(each["seconds"]), str(each["steps"])]
            for each in report["step"].get("tried", ())
        ],
        "The parameters whose gradients have the largest errors": [["parameter", "error", "to spare it"]]
        + [[each["name"], f"{each['error']:.3f}", each["option"]] for each in report["quality"]["worst"]],
        "Targets": [["target", *head, *["stock / sent"] * saves, "codec"]]
        + [
            [
                row["target"],
                *amounts(row),
                *saving(row),
                f"exact: {row['reason']}" if row["reason"] else row["codec"],
            ]
            for row in rows
            if row["target"]
        ],
        "Traffic that no target covers": [[*head, "why", "made by", "to cover it"]]
        + [
            [*amounts(row), row["reason"], row["function"], row["option"]]
            for row in rows
            if not row["target"]
        ],
        "Relative error of one rounding, on sampled values": [["traffic", *codecs]]
        + [
            [label(row), *(f"{row['errors'][c]:.4f}" if c in row["errors"] else "-" for c in codecs)]
            for row in sampled
        ],
    }
    return {title: table for title, table in all_tables.items() if len(table) > 1}


def _advice(report: dict[str, Any]) -> list[str]:
    stock, compressed = report["step"]["stock_seconds"], report["step"]["compressed_seconds"]
    if report["mode"] == "trial":
        return opening.repetition(report)
    if stock and compressed and compressed > stock:
        return ["Advice: compression is predicted to slow this job down. --trial would measure that."]
    if report["advice"]:
        return [f"Advice: {' '.join(report['advice'])}"]
    if report["covered"]:
        return ["Advice: no --compress option is needed."]
    options = dict.fromkeys(row["option"] for row in report["traffic"] if row["option"])
    cure = f"To cover some, try {' '.join(options)}" if options else "The tables say why."
    return [f"Advice: mxcomm covers none of this job's traffic. {cure}"]


def _of_gloo(report: dict[str, Any]) -> list[str]:
    """NCCL's reduce-scatter sends half of gloo's bytes, and so does ours."""
    rows, total = [row for row in report["traffic"] if row["gloo_doubles"]], report["total"]
    place = "between" if total["stock_between"] else "inside"
    if report["mode"] == "observe" and rows:
        return [
            "gloo's reduce-scatter sends twice the bytes of NCCL's, so on NCCL the gain would be smaller."
        ]
    if all(row[f"sent_{place}"] == row[f"stock_{place}"] for row in rows):
        return []
    stock = total[f"stock_{place}"] - sum(row[f"stock_{place}"] for row in rows) / 2
    sent = total[f"sent_{place}"] - sum(row[f"sent_{place}"] for row in rows if row["reason"]) / 2
    return [
        "Half of each saving that is marked * comes from gloo's reduce-scatter, which sends twice the bytes "
        f"of NCCL's. Without that, stock / sent = {stock / sent:.2f} for the job."
    ]


def remarks(report: dict[str, Any]) -> list[str]:
    lines = [*_of_gloo(report), *_advice(report)]
    if uncached := sum(row["uncached"] for row in report["traffic"]):
        lines.append(
            f"Under delta, {size(uncached)} travelled whole because it had no base. "
            "If that is much, raise --cache, or the limit on pinned memory."
        )
    if report["base_bytes"]:
        lines.append(f"The bases of delta took up to {size(report['base_bytes'])} on a rank.")
    if report["unmatched_targets"]:
        lines.append(f"These targets matched no traffic: {', '.join(report['unmatched_targets'])}.")
    if report["unmatched_patterns"]:
        lines.append(
            f"These --exact patterns matched no parameter: {', '.join(report['unmatched_patterns'])}"
        )
    return lines + [f"Note: {note}." for note in report["notes"]]


def render(report: dict[str, Any]) -> str:
    sections = [f"{title}\n{aligned(table)}" for title, table in tables(report).items()]
    first = "\n".join(f"mxcomm {name.lower()}: {line}" for name, line in opening.lines(report).items())
    return "\n\n".join([first, f"mxcomm: {headline(report)}", *sections, "\n".join(remarks(report))])
