"""Holds the trial's times and the prediction of --observe to separate runs of examples/parallel.py.

    python benchmarks/verdict.py [--rates 100mbit 1gbit unshaped] KIND... [-- ARGUMENTS OF THE SCRIPT]

Each run is on two lab hosts, and needs the mxcomm command on PATH. A separate run's step is the median over
--runs runs, which take turns. Each figure's ratio to its separate run is in brackets. "After" is the median
step once the trial has ended, over that of a separate run with the options that the trial has printed.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).parents[1] / "examples/parallel.py"
WARM_UP, AFTER = 3, 12  # steps


def run(rate: str, options: list[str] | None, program: list[str], steps: int) -> tuple[float, Any]:
    """Returns the script's own median step in seconds, and the report."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        launcher = [] if options is None else ["-m", "mxcomm", "--report", str(report), *options]
        command = [sys.executable, *launcher, str(SCRIPT), *program, "--steps", str(steps)]
        done = subprocess.run(
            ["mxcomm", "lab", "--hosts", "2", "--rate", rate, "--", *command], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        found = json.loads(report.read_text()) if launcher else None
    return float(re.findall(r"(\S+) ms a step", done.stdout)[0]) / 1e3, found


def compare(rate: str, program: list[str], args: argparse.Namespace) -> list[str]:
    def separate(*ways: list[str] | None) -> list[tuple[float, Any]]:
        turns = [[run(rate, way, program, args.steps) for way in ways] for _ in range(args.runs)]
        return [
            sorted(runs, key=lambda each: each[0])[(args.runs - 1) // 2] for runs in zip(*turns, strict=True)
        ]

    def beside(figure: float, baseline: float) -> str:
        return f"{1e3 * figure:.0f} ({figure / baseline:.2f})"

    length = WARM_UP + args.trial_steps
    trial = run(rate, ["--trial-steps", str(args.trial_steps)], program, length + AFTER)[1]["step"]
    (stock, _), (compressed, sent), (_, observed) = separate(None, [], ["--observe"])
    whole = max(trial["tried"], key=lambda each: len(each["targets"]))
    chosen = compressed if trial["kept"] == whole["targets"] else stock
    if trial["kept"] not in ([], whole["targets"]):
        ((chosen, _),) = separate(shlex.split(trial["options"]))
    after = statistics.median(seconds for step, seconds, _ in trial["history"] if step > length)
    return [
        *(f"{1e3 * each:.0f}" for each in (stock, compressed)),
        beside(trial["stock_seconds"], stock),
        beside(whole["seconds"], compressed),
        beside(after, chosen),
        beside(observed["step"]["compressed_seconds"], compressed),
        f"{observed['predicted']['sent_between'] / sent['total']['sent_between']:.2f}",
        "+".join(trial["kept"]) or trial["outcome"],
    ]


def main() -> None:
    words = [*sys.argv[1:], "--"]
    own, script = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="+", metavar="KIND")
    parser.add_argument("--rates", nargs="+", default=["100mbit", "1gbit", "unshaped"])
    parser.add_argument("--steps", type=int, default=24, help="of a separate run")
    parser.add_argument("--trial-steps", type=int, default=48)
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args(own)
    head = "kind, rate, stock ms, compressed, trial: stock, compressed, after, predicted, its bytes, kept"
    print(*(f"{cell:14}" for cell in head.split(", ")), sep="")
    for kind in args.kinds:
        for rate in args.rates:
            print(
                *(f"{cell:14}" for cell in (kind, rate, *compare(rate, [kind, *script], args))),
                sep="",
                flush=True,
            )


if __name__ == "__main__":
    main()
