"""Prints the results of train_gpt.py as a table, and draws validation loss against bytes or steps.

    pip install matplotlib
    python benchmarks/train_chart.py RESULTS.jsonl CHART.svg [--curves]

The results must have the codec `none`, which every other run is compared with, seed by seed.
"""

import argparse
import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

EXACT, FEEDBACK = "none", "+feedback"


@dataclass
class Runs:
    """One codec's runs."""

    bits: float
    gigabytes: float
    """Of gradients alone, as `bits` is."""
    losses: dict[int, float] = field(default_factory=dict)  # by seed
    curves: dict[int, dict[int, float]] = field(default_factory=dict)  # by seed and step

    @property
    def loss(self) -> float:
        return mean(self.losses.values())


def read(path: Path) -> dict[str, Runs]:
    codecs: dict[str, Runs] = {}
    for run in map(json.loads, path.read_text().splitlines()):
        runs = codecs.setdefault(run["codec"], Runs(run["bits"], run["bytes_a_host"] / 1e9))
        runs.losses[run["seed"]] = run["loss"]
        runs.curves[run["seed"]] = dict(run["curve"])
    if EXACT not in codecs or any(r.losses.keys() != codecs[EXACT].losses.keys() for r in codecs.values()):
        raise ValueError(f"{path} needs the codec {EXACT}, and the same seeds for every codec")
    return codecs


def label(name: str, quote: str = "") -> str:
    gradients, _, weights = name.partition("/")
    text = quote + gradients.removesuffix(FEEDBACK) + quote + " with feedback" * gradients.endswith(FEEDBACK)
    return f"{text}, weights {quote}{weights}{quote}" if weights else text


def print_table(codecs: dict[str, Runs]) -> None:
    exact = codecs[EXACT]
    print("| gradients | bits a value | GB a host | mean loss | ratio to exact | that ratio, by seed |")
    print("|---|---|---|---|---|---|")
    for name, runs in codecs.items():
        ratios = [loss / exact.losses[seed] for seed, loss in runs.losses.items()]
        print(
            f"| {label(name, '`')} | {runs.bits:g} | {runs.gigabytes:.1f} | {runs.loss:.4f} "
            f"| {runs.loss / exact.loss:.4f} | {min(ratios):.4f} to {max(ratios):.4f} |"
        )


def against_steps(codecs: dict[str, Runs]) -> Figure:
    """Draws the mean loss, and beside it the differences, which are too small to show there."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, differences = figure.subplots(1, 2)
    exact = codecs[EXACT].curves
    for (name, runs), style in zip(codecs.items(), itertools.cycle(["-", "--", ":"])):
        steps = list(next(iter(runs.curves.values())))
        means = [mean(curve[step] for curve in runs.curves.values()) for step in steps]
        text = "exact" if name == EXACT else f"gradients {label(name)}"
        (line,) = losses.plot(steps, means, style, label=text)
        excess = [
            [100 * (c[step] / exact[seed][step] - 1) for seed, c in runs.curves.items()] for step in steps
        ]
        color = line.get_color()
        differences.plot(steps, list(map(mean, excess)), style, color=color)
        differences.fill_between(
            steps, list(map(min, excess)), list(map(max, excess)), color=color, alpha=0.15, lw=0
        )
    differences.axhline(1, color="0.5", lw=0.8, label="1% above exact")
    losses.set(xlabel="step", ylabel="validation loss, nats a byte")
    differences.set(xlabel="step", ylabel="above the same seed's exact run, %")
    losses.legend(title="mean over seeds", frameon=False)
    differences.legend(title="mean and range over seeds", frameon=False)
    return figure


def against_bytes(codecs: dict[str, Runs]) -> Figure:
    codecs = {name: runs for name, runs in codecs.items() if "/" not in name}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    exact = codecs[EXACT].loss
    for feedback, style, text in (False, "o-", "without error feedback"), (True, "s--", "with it"):
        series = [runs for name, runs in codecs.items() if name.endswith(FEEDBACK) == feedback]
        series.sort(key=lambda runs: runs.gigabytes)
        below = [runs.loss - min(runs.losses.values()) for runs in series]
        above = [max(runs.losses.values()) - runs.loss for runs in series]
        if series:
            sent, losses = [runs.gigabytes for runs in series], [runs.loss for runs in series]
            axes.errorbar(sent, losses, [below, above], fmt=style, label=text, capsize=3, ms=4, lw=1)
    for name, x in {name.removesuffix(FEEDBACK): runs.gigabytes for name, runs in codecs.items()}.items():
        axes.axvline(x, color="0.8", lw=0.5, zorder=1)
        axes.text(x, 1.02, name, transform=axes.get_xaxis_transform(), rotation=90, ha="center", va="bottom")
    axes.set(xscale="log", xlabel="GB that each host sends in the run", ylabel="validation loss, nats a byte")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axhspan(exact, 1.01 * exact, color="0.92", zorder=0, label="within 1% of exact")
    axes.legend(title="mean and range over seeds", loc="upper center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    parser.add_argument("--curves", action="store_true", help="draw the loss against steps")
    args = parser.parse_args()
    try:
        codecs = read(args.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print_table(codecs)
    figure = against_steps(codecs) if args.curves else against_bytes(codecs)
    # Text stays text, which keeps the file small. The same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxcomm"}):
        figure.savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
