"""Run examples/parallel.py on lab hosts: by itself, under --observe, and compressed.

    python benchmarks/unchanged_job.py [--rate 1gbit] [--runs 3] KIND... [-- ARGUMENTS OF THE SCRIPT]

Bytes are the interface counters of all hosts over the whole job, its start included. A step is the median of
a run's steps, and the least of those over the runs, which take turns. It needs the mxcomm command on PATH.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).parents[1] / "examples/parallel.py"


class Result(NamedTuple):
    step: float
    counted: int
    reported: int
    loss: str
    digest: str


def run(lab: list[str], options: list[str] | None, program: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        launcher = [] if options is None else ["-m", "mxcomm", "--report", str(report), *options]
        command = ["mxcomm", "lab", "--json", *lab, "--", sys.executable, *launcher, str(SCRIPT), *program]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        reported = json.loads(report.read_text())["total"]["sent_between"] if launcher else 0
    ended = json.loads(done.stdout)
    loss, step, digest = re.findall(r"to (\S+), (\S+) ms a step, digest (\w+)", done.stdout)[0]
    return Result(float(step), sum(host["sent_bytes"] for host in ended["hosts"]), reported, loss, digest)


def main() -> None:
    words = [*sys.argv[1:], "--"]
    own, script = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="+", metavar="KIND")
    parser.add_argument("--rate", default="unshaped")
    parser.add_argument("--ranks-per-host", default="1")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--compress", default="tp=int8:128,pp=int8:128", help="beside the default targets")
    args = parser.parse_args(own)
    modes = {"stock": None, "observed": ["--observe"], "compressed": ["--compress", args.compress]}
    lab = ["--hosts", "2", "--ranks-per-host", args.ranks_per_host, "--rate", args.rate]
    print("kind      mode              MB  stock/MB  reported/MB   step ms  stock/step    loss  bits")
    for kind in args.kinds:
        turns = [[run(lab, options, [kind, *script]) for options in modes.values()] for _ in range(args.runs)]
        stock, *_ = results = list(map(min, zip(*turns, strict=True)))
        for mode, r in zip(modes, results, strict=True):
            reported = f"{r.reported / r.counted:.3f}" if r.reported else "-"
            bits = "same" if r.digest == stock.digest else "other"
            print(
                f"{kind:10}{mode:11}{r.counted / 1e6:9.1f}{stock.counted / r.counted:10.2f}{reported:>13}"
                f"{r.step:10.2f}{stock.step / r.step:12.3f}{r.loss:>8}  {bits}",
                flush=True,
            )


if __name__ == "__main__":
    main()
