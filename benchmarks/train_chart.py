"""Prints the results of train_gpt.py as a table, and draws validation loss against bytes.

    pip install matplotlib
    python benchmarks/train_chart.py RESULTS.jsonl CHART.svg

The results must have the codec `none`, which every other run is compared with, seed by seed.
"""

import argparse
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
    losses: dict[int, float] = field(default_factory=dict)  # by seed

    @property
    def loss(self) -> float:
        return mean(self.losses.values())


def read(path: Path) -> dict[str, Runs]:
    codecs: dict[str, Runs] = {}
    for run in map(json.loads, path.read_text().splitlines()):
        runs = codecs.setdefault(run["codec"], Runs(run["bits"], run["bytes_a_host"] / 1e9))
        runs.losses[run["seed"]] = run["loss"]
    if EXACT not in codecs or any(r.losses.keys() != codecs[EXACT].losses.keys() for r in codecs.values()):
        raise ValueError(f"{path} needs the codec {EXACT}, and the same seeds for every codec")
    return codecs


def print_table(codecs: dict[str, Runs]) -> None:
    exact = codecs[EXACT]
    print("| gradients | bits a value | GB a host | mean loss | ratio to exact | that ratio, by seed |")
    print("|---|---|---|---|---|---|")
    for name, runs in codecs.items():
        label = f"`{name.removesuffix(FEEDBACK)}`" + (" with feedback" if name.endswith(FEEDBACK) else "")
        ratios = [loss / exact.losses[seed] for seed, loss in runs.losses.items()]
        print(
            f"| {label} | {runs.bits:g} | {runs.gigabytes:.1f} | {runs.loss:.4f} "
            f"| {runs.loss / exact.loss:.4f} | {min(ratios):.4f} to {max(ratios):.4f} |"
        )


def draw(codecs: dict[str, Runs], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    exact = codecs[EXACT].loss
    for feedback, style, label in (False, "o-", "without error feedback"), (True, "s--", "with it"):
        series = [runs for name, runs in codecs.items() if name.endswith(FEEDBACK) == feedback]
        series.sort(key=lambda runs: runs.gigabytes)
        below = [runs.loss - min(runs.losses.values()) for runs in series]
        above = [max(runs.losses.values()) - runs.loss for runs in series]
        if series:
            sent, losses = [runs.gigabytes for runs in series], [runs.loss for runs in series]
            axes.errorbar(sent, losses, [below, above], fmt=style, label=label, capsize=3, ms=4, lw=1)
    for name, x in {name.removesuffix(FEEDBACK): runs.gigabytes for name, runs in codecs.items()}.items():
        axes.axvline(x, color="0.8", lw=0.5, zorder=1)
        axes.text(x, 1.02, name, transform=axes.get_xaxis_transform(), rotation=90, ha="center", va="bottom")
    axes.set(xscale="log", xlabel="GB that each host sends in the run", ylabel="validation loss, nats a byte")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axhspan(exact, 1.01 * exact, color="0.92", zorder=0, label="within 1% of exact")
    axes.legend(title="mean and range over seeds", loc="upper center", frameon=False)
    # Text stays text, which keeps the file small. The same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxcomm"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    try:
        codecs = read(args.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print_table(codecs)
    draw(codecs, args.chart)


if __name__ == "__main__":
    main()
