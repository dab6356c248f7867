"""A job's report as one HTML page, which loads nothing else."""

from html import escape
from typing import Any

from . import charts, opening, text

_STYLE = """
:root { color-scheme: light dark; --quiet: #8a94a0; --loud: #1f77b4 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin-top: 1.8em } h3 { font-size: 1em; margin-bottom: .2em }
p, h3 { max-width: 52em; overflow-wrap: anywhere }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1em .2em 0; border-bottom: 1px solid #8884; white-space: nowrap }
"""


def render(report: dict[str, Any]) -> str:
    parts = [f"<p><b>{name}.</b> {escape(line)}</p>" for name, line in opening.lines(report).items()]
    parts += [f"<p>{escape(line)}</p>" for line in (text.headline(report), *text.remarks(report))]
    parts += _charts_of_the_run(report)
    parts += _bytes_charts(report)
    for title, table in text.tables(report).items():
        head, *rows = (
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
        )
        parts.append(f'<h2>{escape(title)}</h2><div class="table"><table>{head}{"".join(rows)}</table></div>')
    for row in report["traffic"]:
        if row["errors"]:
            bars = [
                (codec, error, f"{error:.4f}", codec == row["codec"])
                for codec, error in row["errors"].items()
            ]
            parts.append(
                charts.bars(f"Error of one rounding of {text.label(row)}", bars, max(row["errors"].values()))
            )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>mxcomm report</title><style>{_STYLE}{charts.STYLE}</style></head>\n"
        "<body><h1>mxcomm report</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _charts_of_the_run(report: dict[str, Any]) -> list[str]:
    steps, history = report["step"]["steps"], report["step"]["history"]
    has_codecs = report["covered"] > 0
    times: dict[str, list[tuple[int, float]]] = {"stock": [], "compressed": []}
    for step, seconds, compressed in history:
        times["compressed" if compressed and has_codecs else "stock"].append((step, seconds))
    errors = {"the whole model, in the sampled steps": report["quality"]["history"]}
    return [
        charts.over_steps("The time of a step", times, steps, opening.duration),
        charts.over_steps("The relative error of the optimizer's gradient", errors, steps, "{:.3g}".format),
    ]


def _bytes_charts(report: dict[str, Any]) -> list[str]:
    place = "between" if report["total"]["stock_between"] else "inside"
    kinds = ["stock", "sent"] if report["mode"] != "observe" else ["stock"]
    totals: dict[str, dict[str, int]] = {}
    for row in report["traffic"]:
        own = totals.setdefault(row["target"] or "no target", dict.fromkeys(kinds, 0))
        for kind in kinds:
            own[kind] += row[f"{kind}_{place}"]
    longest = max((count for own in totals.values() for count in own.values()), default=0)
    drawn = [
        charts.bars(
            target,
            [(kind, count, text.size(count), kind == kinds[-1]) for kind, count in own.items()],
            longest,
        )
        for target, own in totals.items()
    ]
    return [f"<h2>Bytes {place} hosts</h2>", *drawn] if drawn else []
