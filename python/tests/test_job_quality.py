"""The error of the optimizer's gradient in a job's report, against an exact reduction."""

import json
import random
import shlex

import pytest
import torch

import jobs
from jobs import SCRIPTS
from mxcomm._compat.request import Part
from mxcomm._observe import gradients
from mxcomm._observe.gradient_sample import Runs
from mxcomm._observe.history import History
from support import needs_gpu


def run(kind, micro_batches=1, options=(), ranks=2, device="cpu"):
    """Returns the report's figures, and the true errors of the model and of each parameter."""
    env = jobs.on_one_gpu if device != "cpu" else lambda _: {}
    program = SCRIPTS / "gradient_error.py", kind, device, micro_batches, 20 if micro_batches == 1 else 12
    ended = jobs.run(*program, options=options, ranks=ranks, env=env)
    return ended.report["quality"], *json.loads(ended.find("found: (.*)"))


@pytest.mark.parametrize(
    ("kind", "micro_batches", "ranks", "device"),
    [
        ("ddp", 4, 2, "cpu"),
        ("fsdp2", 1, 3, "cpu"),
        ("fsdp2", 4, 2, "cpu"),
        ("hsdp", 1, 4, "cpu"),
        pytest.param("ddp", 1, 2, "cuda:0", marks=needs_gpu),
        pytest.param("fsdp2", 4, 2, "cuda:0", marks=needs_gpu),
    ],
)
def test_the_reported_error_is_that_of_the_optimizers_gradient(kind, micro_batches, ranks, device):
    quality, whole, by_name = run(kind, micro_batches, ranks=ranks, device=device)
    print(f"reported {quality['gradient_error']:.4f}, true {whole:.4f}")
    assert quality["measured"] and quality["gradient_error"] == pytest.approx(whole, rel=0.1)
    assert len(quality["worst"]) == 5
    for each in quality["worst"]:
        assert each["error"] == pytest.approx(by_name[each["name"]], rel=0.2), each


def test_the_options_that_it_prints_spare_their_parameters():
    quality, whole, _ = run("ddp")
    assert quality["gradient_error"] == pytest.approx(whole, rel=0.1)
    named = {each["name"]: each["option"] for each in quality["worst"][:3]}
    named |= {each["name"]: each["option"] for each in quality["worst"] if "[odd]" in each["name"]}
    quality, less, by_name = run("ddp", options=shlex.split(" ".join(named.values())))
    assert {name for name, error in by_name.items() if error < 1e-4} == named.keys()
    assert less < whole and quality["gradient_error"] == pytest.approx(less, rel=0.1)


def test_runs_lie_in_their_parameters_and_never_in_padding():
    draws = random.Random(0)
    for _ in range(200):
        sizes = [
            [draws.choice([0, 1, 31, 33, 700, 9000]) for _ in range(4)] for _ in range(draws.randint(1, 3))
        ]
        shares = [[Part(size, (str(i),) * (i != 2)) for i, size in enumerate(share)] for share in sizes]
        shards = [torch.arange(1.0, 5).repeat_interleave(torch.tensor(share)) for share in sizes]
        runs, draw = (
            Runs(shares, rank := draws.randrange(len(shares)), torch.device("cpu")),
            draws.randrange(2**40),
        )
        own = runs.take(shards[rank], draw, only_own=True)
        assert torch.equal(own, runs.take(torch.cat(shards), draw, only_own=False)[runs.own])
        assert ((own == 0) | (own == runs.owners[:, None] + 1)).all()
        counted = torch.zeros(4).index_add_(0, runs.owners, (own > 0).sum(1) * runs.weights)
        assert counted.tolist() == pytest.approx(
            [size * (i != 2) for i, size in enumerate(sizes[rank])], rel=1e-4
        )


def test_sampling_stays_rare_and_its_history_bounded():
    sampled = [call for call in range(1 << 16) if gradients.window_of(call) is not None]
    assert sampled[:4] == [2, 4, 8, 9] and len(sampled) < 0.07 * (1 << 16)
    history = History()
    for step in sampled:
        history.add(step, 1.0, 1.0)
    assert 200 < len(history.points) <= 512 and len({step >> 13 for step, _, _ in history.points}) == 8
