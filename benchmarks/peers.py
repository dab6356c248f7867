"""Time a pooled forward and backward step against gloo and TorchRec, on shaped links.

Ranks run on hosts that `mxcomm lab` makes, each with a tensor of Gaussian values. Times are medians
over the steps, on the slowest rank. A path whose result is wrong fails the run. It needs Go, the Python
package installed from this clone, TorchRec, and what the lab needs.

  gloo        all_to_all_single and the layout passes around it
  gloo-tuned  the same from sends and receives, ordered so that both directions of a link are busy
  loopback    one host, with shared memory turned off; shared is the same with it on
  kernels     no exchange: each rank encodes and decodes its two tensors, all ranks at once
  go-clear    without TLS, as gloo is; the other Go paths encrypt
  vs          the time of those paths, in float32 and bf16, over this one's
  interfaces  what all hosts sent in a step
  reported    our own count of bytes over that
  predicted   the time from `mxcomm savings --link` over this one's
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
COLS = 1024
# The steps to time on each link.
LINKS = {"100mbit": 2, "1gbit": 7, "4gbit": 15, "unshaped": 21, "loopback": 21, "shared": 21}
ONE_HOST = ("loopback", "shared")
UNSHAPED = ("unshaped", *ONE_HOST)
GLOO_PATHS = ["gloo-float32", "gloo-bf16", "gloo-tuned-float32", "gloo-tuned-bf16"]
TORCH_PATHS = [*GLOO_PATHS, "kernels", "mxcomm-pytorch", "torchrec-mx4"]
MX4 = ("mx4:8", "mx4:16")
GO_PATHS = {
    "mxcomm-go": MX4,
    "mxcomm-go-clear": MX4,
    "mxcomm-go-bf16": ("bf16",) * 2,
    "mxcomm-go-float32": ("none",) * 2,
}


@dataclass
class Timing:
    path: str
    seconds: float
    error: float
    interface_bytes: float = 0
    reported_bytes: float = 0
    predicted_seconds: float = 0

    def correct(self) -> bool:
        """Whether the relative error is the format's on Gaussian values."""
        if self.path.endswith("float32"):
            return self.error == 0
        return 0.001 < self.error < 0.002 if self.path.endswith("bf16") else 0.09 < self.error < 0.125


@dataclass
class Bench:
    mxcomm: Path
    sample: Path  # one rank's tensor
    ranks: int
    rows: int
    link: str

    def call(self, *args: object) -> Any:
        env = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.ranks)), **os.environ}
        env["MXCOMM_ROUTE"] = "peer" if self.link == "shared" else "network"
        done = subprocess.run([self.mxcomm, *map(str, args)], env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout)

    def in_lab(self, *command: object) -> tuple[list[Any], int]:
        """Returns what the ranks printed, and the bytes that the interfaces sent."""
        place = ["--hosts", self.ranks, "--rate", self.link]
        if self.link in ONE_HOST:
            place = ["--hosts", 1, "--ranks-per-host", self.ranks]
        report = self.call("lab", "--json", *place, "--", *command)
        sent = sum(host["sent_bytes"] for host in report["hosts"])
        return [json.loads(text) for text in report["stdout"] if text], sent

    def torch(self, paths: list[str]) -> tuple[list[Timing], list[Timing]]:
        """Returns the timings of a step and, on an unshaped link, of a 4 KiB exchange."""
        # FBGEMM's CPU codec takes seconds a step.
        steps = {path: 1 if path == "torchrec-mx4" else LINKS[self.link] for path in paths}
        args = ["--rows", self.rows, "--cols", COLS, "--steps", json.dumps(steps)]
        if self.link in UNSHAPED:
            args.append("--small")
        ranks, _ = self.in_lab(sys.executable, HERE / "peers_rank.py", *args)

        def merge(kind: str, path: str) -> Timing:
            each = [rank[kind][path] for rank in ranks]
            worst = (max(one[key] for one in each) for key in ("seconds", "error"))
            totals = (sum(one.get(key, 0) for one in each) for key in ("interface_bytes", "reported_bytes"))
            return Timing(path, *worst, *totals)

        return [merge("step", path) for path in paths], [merge("small", path) for path in ranks[0]["small"]]

    def go(self, path: str) -> Timing:
        (forward, backward), steps = GO_PATHS[path], LINKS[self.link] + 1  # `run` has no warm-up
        clear = ["MXCOMM_SECRET=", "MXCOMM_INSECURE=1"] if path.endswith("clear") else []
        ranks, sent = self.in_lab(
            *("env", *clear),
            *(self.mxcomm, "run", "--json", "--steps", steps, "--forward", forward, "--backward", backward),
            *("--batch", [self.rows] * self.ranks, "--dims", [COLS] * self.ranks),
        )
        wire = sum(rank["wire_bytes"] for rank in ranks)
        seconds = max(rank["step_seconds"] for rank in ranks)
        return Timing(path, seconds, go_error(ranks), sent / steps, wire / steps)

    def go_small(self) -> Timing:
        sweep = ["--min", "4KiB", "--max", "4KiB", "--steps", 1000, "--codec", "mx4:8"]
        (lines,), _ = self.in_lab(self.mxcomm, "bench", "exchange", "--json", *sweep)
        return Timing("mxcomm-go", lines[0]["step_seconds"] / 2, go_error(lines))

    def predict(self) -> dict[str, float]:
        """Returns the seconds of one exchange with each codec."""
        codecs = [codec for pair in GO_PATHS.values() for codec in pair]
        link = ["--link", self.link, "--ranks", self.ranks]
        rows = self.call("savings", "--json", "--codec", ",".join(codecs), *link, self.sample)
        return {row["codec"]: row["seconds"] for row in rows}

    def run(self, paths: list[str]) -> list[Timing]:
        steps, small = self.torch([path for path in paths if path in TORCH_PATHS])
        steps += [self.go(path) for path in paths if path in GO_PATHS]
        if self.link in UNSHAPED:
            small.append(self.go_small())
        else:
            predicted = self.predict()
            for timing in steps:
                codecs = MX4 if timing.path == "mxcomm-pytorch" else GO_PATHS.get(timing.path, ())
                timing.predicted_seconds = sum(predicted[codec] for codec in codecs)
        show(f"{self.link}: a step with {self.ranks * self.rows * COLS * 4 >> 20} MiB a rank", steps)
        show(f"{self.link}: one exchange of 4 KiB a rank", small)
        return steps + small


def go_error(reports: list[Any]) -> float:
    return float(max(report[f"{side}_rel_error"] for report in reports for side in ("forward", "backward")))


def show(title: str, timings: list[Timing]) -> None:
    if not timings:
        return

    def ratio(a: float, b: float, digits: int = 2) -> str:
        return f"{a / b:.{digits}f}" if a and b else ""

    seconds = {t.path: t.seconds for t in timings}
    baselines = [seconds.get(path, 0) for path in GLOO_PATHS]
    line = "{:<19}{:>9}{:>9}{:>6}{:>10}{:>6}{:>14}{:>15}{:>10}{:>11}".format
    columns = ["vs gloo", "bf16", "vs tuned", "bf16", "error", "interfaces MB", "reported", "predicted"]
    print(f"\n{title}")
    print(line("path", "ms", *columns))
    for t in timings:
        print(
            line(
                t.path,
                f"{1e3 * t.seconds:.{1 if t.seconds > 0.01 else 3}f}",
                *(ratio(baseline, t.seconds) for baseline in baselines),
                f"{'' if t.correct() else 'WRONG '}{t.error:.4f}",
                ratio(t.interface_bytes if t.interface_bytes > 1e4 else 0, 1e6),
                ratio(t.reported_bytes, t.interface_bytes if t.interface_bytes > 1e4 else 0, 3),
                ratio(t.predicted_seconds, t.seconds),
            ).rstrip(),
            flush=True,
        )


def main() -> None:
    everything = [*TORCH_PATHS, *GO_PATHS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--paths", nargs="+", choices=everything, default=everything)
    parser.add_argument("--mib", type=int, default=64, help="size of each rank's tensor (default: 64)")
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8], default=2)
    args = parser.parse_args()
    if args.mib < 1:
        parser.error("--mib must be at least 1")

    rows = (args.mib << 20) // (4 * args.ranks * COLS)
    with tempfile.TemporaryDirectory() as folder:
        mxcomm, sample = Path(folder, "mxcomm"), Path(folder, "sample.npy")
        subprocess.run(["go", "build", "-o", mxcomm, "./cmd/mxcomm"], cwd=HERE.parent, check=True)
        np.save(sample, np.random.default_rng(0).standard_normal((args.ranks * rows, COLS), dtype=np.float32))
        benches = [Bench(mxcomm, sample, args.ranks, rows, link) for link in args.links]
        timings = [timing for bench in benches for timing in bench.run(args.paths)]
    if wrong := sorted({t.path for t in timings if not t.correct()}):
        sys.exit(f"wrong results from {', '.join(wrong)}")


if __name__ == "__main__":
    main()
