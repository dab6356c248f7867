"""The charts of a report's page. Their text is HTML, so that it keeps its size on a narrow screen."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

STYLE = """
.bars, .plot { display: grid; gap: .2em .6em; max-width: 760px }
.bars { grid-template-columns: 6.5em 1fr 5em; align-items: center }
.bars i { height: 1em; min-width: 1px }
.plot { grid-template-columns: 4.2em 1fr; font-size: .87em }
.plot svg { width: 100%; height: 13em; overflow: visible; border: solid #8888; border-width: 0 0 1px 1px }
.plot path { fill: none; vector-effect: non-scaling-stroke; stroke-linecap: round }
.x, .y { display: flex; justify-content: space-between } .x { grid-column: 2 }
.y { flex-direction: column; text-align: right; line-height: 0; white-space: nowrap }
.key { margin: .2em 0 .8em } .key i { display: inline-block; width: .7em; height: .7em; border-radius: 50% }
"""

Bar = tuple[str, float, str, bool]
"""Its label, its length, that length in words, and whether it stands out."""
Points = Sequence[tuple[int, float]]


def _color(loud: bool) -> str:
    return f"var(--{'loud' if loud else 'quiet'})"


def bars(title: str, rows: Sequence[Bar], longest: float) -> str:
    cells = (
        f"<span>{escape(label)}</span>"
        f'<i style="width: {length / (longest or 1):.1%}; background: {_color(loud)}"></i>'
        f"<span>{escape(words)}</span>"
        for label, length, words, loud in rows
    )
    return f'<h3>{escape(title)}</h3><div class="bars">{"".join(cells)}</div>'


def over_steps(title: str, series: Mapping[str, Points], steps: int, words: Callable[[float], str]) -> str:
    """Draws a dot for each point. The last series stands out, and a few far outliers lie on the top edge."""
    values = sorted(value for points in series.values() for _, value in points)
    if not values:
        return ""
    top = _round_up(min(values[-1], 2 * values[(len(values) - 1) * 19 // 20]))
    shapes, keys = ['<path d="M0 0H100M0 50H100" stroke="#8883"/>'], []
    for name, points in series.items():
        color = _color(name == list(series)[-1])
        dots = "".join(f"M{100 * step / steps:.2f} {100 - 100 * min(1, y / top):.2f}h0" for step, y in points)
        shapes.append(f'<path d="{dots}" stroke="{color}" stroke-width="5"/>')
        keys += [f'<i style="background: {color}"></i> {escape(name)}'] if points else []
    keys += ["Longer ones lie on the top edge."] if values[-1] > top else []
    marks = "".join(f"<span>{escape(mark)}</span>" for mark in (words(top), words(top / 2), "0"))
    return (
        f'<h2>{escape(title)}</h2><p class="key">{" &ensp; ".join(keys)}</p>'
        f'<div class="plot"><div class="y">{marks}</div>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 100 100" preserveAspectRatio="none">'
        f'{"".join(shapes)}</svg><div class="x"><span>step 0</span><span>{steps:,}</span></div></div>'
    )


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) if value > 0 else 1.0
    return next(unit * factor for factor in (1, 2, 3, 4, 6, 8, 10, 20) if unit * factor >= value)
