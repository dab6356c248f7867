"""Holds whole jobs, drawn at random, to their stock runs. $MXCOMM_TEST_JOBS draws more of them."""

import os

import pytest
import torch

import jobs
from jobs import SCRIPTS
from support import needs_gpu

COUNT = int(os.environ.get("MXCOMM_TEST_JOBS", 16))
# One rounding's error is 0.11 to 0.14, and a value of HSDP's is rounded three times.
LEAST_ERROR, MOST_ERROR = 0.05, 0.27


def run(folder, device, options):
    """Returns for each job what each rank saw. On GPUs, the groups inside a host are exact by default."""

    def env(rank):
        return jobs.two_hosts(rank) | (jobs.on_one_gpu(rank) if device != "cpu" else {})

    folder.mkdir()
    ended = jobs.run(SCRIPTS / "drawn.py", COUNT, folder, device, options=options, ranks=4, env=env)
    assert options is None or not ended.report["notes"]
    return [[torch.load(folder / f"{job} of rank {rank}") for rank in range(4)] for job in range(COUNT)]


def same(ours, stock, job):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, msg=lambda text: f"{text}\n{job}")


def gradient_errors(ours, stock):
    """Gives each parameter's error in each step, over all ranks' shards."""
    errors = {}
    for step, gradients in enumerate(stock[0]["gradients"]):
        assert [list(rank["gradients"][step]) for rank in ours] == [list(r["gradients"][step]) for r in stock]
        for name in gradients:
            actual, exact = (
                torch.cat([rank["gradients"][step].get(name, torch.zeros(0)).flatten() for rank in run])
                for run in (ours, stock)
            )
            errors[step, name] = float((actual - exact).float().norm() / (exact.float().norm() + 1e-30))
    return errors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_drawn_jobs_compute_what_they_do_without_us(device, tmp_path):
    stock_runs = run(tmp_path / "stock", device, None)
    exact_runs = run(tmp_path / "exact", device, ["--compress", "gradients=none"])
    default_runs = run(tmp_path / "default", device, [])
    for stock, exact, default in zip(stock_runs, exact_runs, default_runs, strict=True):
        job = stock[0]["job"]
        for rank in range(4):
            for seen in "gradients", "outputs", "norms", "weights":
                same(exact[rank][seen], stock[rank][seen], job)
            first_step = slice(job["micro_batches"])
            same(default[rank]["outputs"][first_step], stock[rank]["outputs"][first_step], job)
            same(default[rank]["weights"], default[0]["weights"], job)  # No replica has drifted.
        errors = gradient_errors(default, stock)
        assert LEAST_ERROR < max(errors.values()) < MOST_ERROR, (job, max(errors, key=errors.get))
        frozen = [name for name in stock[0]["weights"] if job["frozen"] and "blocks.0.up" in name]
        assert len(frozen) == 2 * job["frozen"]
        for name in frozen:
            same(default[0]["weights"][name], stock[0]["weights"][name], job)
