"""A job's report as one HTML page, which loads nothing else."""

from collections.abc import Sequence
from html import escape
from typing import Any

from . import text

_STYLE = """
:root { color-scheme: light dark; --quiet: #8a94a0; --loud: #1f77b4 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin-top: 1.8em } h3 { font-size: 1em; margin-bottom: .2em }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1em .2em 0; border-bottom: 1px solid #8884; white-space: nowrap }
svg { width: 100%; max-width: 760px } text { fill: currentColor; font-size: 13px }
"""
_LABEL, _LONGEST, _LINE = 120, 540, 20  # pixels

Bar = tuple[str, float, str, bool]
"""Its label, its length, that length in words, and whether it stands out."""


def render(report: dict[str, Any]) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in (text.headline(report), *text.remarks(report))]
    parts += _bytes_charts(report)
    for title, table in text.tables(report).items():
        head, *rows = (
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
        )
        parts.append(f"<h2>{escape(title)}</h2><div><table>{head}{''.join(rows)}</table></div>")
    for row in report["traffic"]:
        if row["errors"]:
            bars = [
                (codec, error, f"{error:.4f}", codec == row["codec"])
                for codec, error in row["errors"].items()
            ]
            parts.append(_chart(f"Error of {text.label(row)}", bars, max(row["errors"].values())))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>mxcomm report</title><style>{_STYLE}</style></head>\n"
        "<body><h1>mxcomm report</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _bytes_charts(report: dict[str, Any]) -> list[str]:
    place = "between" if report["total"]["stock_between"] else "inside"
    kinds = ["stock", "sent"] if report["mode"] == "compress" else ["stock"]
    totals: dict[str, dict[str, int]] = {}
    for row in report["traffic"]:
        own = totals.setdefault(row["target"] or "no target", dict.fromkeys(kinds, 0))
        for kind in kinds:
            own[kind] += row[f"{kind}_{place}"]
    longest = max((count for own in totals.values() for count in own.values()), default=0)
    charts = [
        _chart(
            target,
            [(kind, count, text.size(count), kind == kinds[-1]) for kind, count in own.items()],
            longest,
        )
        for target, own in totals.items()
    ]
    return [f"<h2>Bytes {place} hosts</h2>", *charts] if charts else []


def _chart(title: str, bars: Sequence[Bar], longest: float) -> str:
    shapes = []
    for index, (label, length, words, loud) in enumerate(bars):
        y, width = index * _LINE, max(1.0, _LONGEST * length / (longest or 1))
        shapes.append(
            f'<text x="0" y="{y + 14}">{escape(label)}</text>'
            f'<rect x="{_LABEL}" y="{y + 2}" width="{width:.1f}" height="{_LINE - 4}" '
            f'fill="var(--{"loud" if loud else "quiet"})"/>'
            f'<text x="{_LABEL + width + 6:.1f}" y="{y + 14}">{escape(words)}</text>'
        )
    box = f"0 0 {_LABEL + _LONGEST + 100} {len(bars) * _LINE}"
    name = escape(title)
    return f'<h3>{name}</h3><svg role="img" aria-label="{name}" viewBox="{box}">{"".join(shapes)}</svg>'
