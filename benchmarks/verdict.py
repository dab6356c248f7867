"""Holds the trial's times and the prediction of --observe to separate runs of examples/parallel.py.

    python benchmarks/verdict.py [--rates 100mbit 1gbit unshaped] KIND... [-- ARGUMENTS OF THE SCRIPT]

Each run is on two lab hosts, and needs the mxcomm command on PATH. The first two figures are of the separate
runs, and the others are ratios to those, each the median over --runs. "After" is the step once the trial has
ended, over that of a separate run with the options that the trial has printed.
"""

import argparse
import itertools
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


def measure(rate: str, program: list[str], args: argparse.Namespace) -> tuple[dict[str, float], str]:
    """Runs the job once in each way, and returns the figures and the trial's outcome."""
    length = WARM_UP + args.trial_steps
    stock, _ = run(rate, None, program, args.steps)
    trial = run(rate, ["--trial-steps", str(args.trial_steps)], program, length + AFTER)[1]["step"]
    compressed, sent = run(rate, [], program, args.steps)
    _, observed = run(rate, ["--observe"], program, args.steps)
    whole = max(trial["tried"], key=lambda each: len(each["targets"]))
    chosen = compressed if trial["kept"] == whole["targets"] else stock
    if trial["kept"] not in ([], whole["targets"]):
        chosen, _ = run(rate, shlex.split(trial["options"]), program, args.steps)
    return {
        "stock ms": 1e3 * stock,
        "compressed": 1e3 * compressed,
        "trial: stock": trial["stock_seconds"] / stock,
        "trial: ours": whole["seconds"] / compressed,
        "after": statistics.median(seconds for step, seconds, _ in trial["history"] if step > length)
        / chosen,
        "predicted": observed["step"]["compressed_seconds"] / compressed,
        "its bytes": observed["predicted"]["sent_between"] / sent["total"]["sent_between"],
    }, "+".join(trial["kept"]) or trial["outcome"]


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
    for index, (kind, rate) in enumerate(itertools.product(args.kinds, args.rates)):
        runs, outcomes = zip(*(measure(rate, [kind, *script], args) for _ in range(args.runs)), strict=True)
        if index == 0:
            print(*(f"{cell:14}" for cell in ("kind", "rate", *runs[0], "kept")), sep="")
        medians = (f"{statistics.median(each[name] for each in runs):.2f}" for name in runs[0])
        print(*(f"{cell:14}" for cell in (kind, rate, *medians, ", ".join(outcomes))), sep="", flush=True)


if __name__ == "__main__":
    main()
