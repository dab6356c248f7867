"""Weights that travel as their changes, in an unchanged job and under the FSDP2 hook."""

import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import jobs
import mxcomm
from jobs import SCRIPTS, saving
from support import assert_same, gaussian, needs_gpu


def run(folder, device, options):
    """Returns how the job ended, and each rank's digests. HSDP's shards lie on two hosts."""

    def env(rank):
        return {"MXCOMM_DOMAIN": f"host{rank % 2}"} | (jobs.on_one_gpu(rank) if device != "cpu" else {})

    ended = jobs.run(SCRIPTS / "changing.py", folder, device, options=options, ranks=4, env=env)
    return ended, [json.loads(re.search("digests: (.*)", output)[1]) for output in ended.outputs]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_a_job_has_the_stock_runs_bits_whatever_changes_its_weights_and_whatever_its_cache(device, tmp_path):
    exact = ["--compress", "gradients=none,broadcasts=delta"]
    _, stock = run(tmp_path / "stock", device, None)
    roomy, digests = run(tmp_path / "roomy", device, exact)
    assert digests == stock
    # Ranks need not have the same cap.
    tight, digests = run(
        tmp_path / "tight", device, lambda rank: [*exact, "--cache", f"{600 + 100 * rank} kB"]
    )
    assert digests == stock

    calls = {("weights", "all_gather"), ("weights", "broadcast"), ("broadcasts", "broadcast")}
    assert roomy.compressed() == tight.compressed() == {(*call, "delta") for call in calls}
    assert not roomy.report["notes"] and not any(row["uncached"] for row in roomy.report["traffic"])
    assert not roomy.rows(target="weights", reason="not float32, bfloat16 or float16")
    for row in roomy.rows(codec="delta"):  # Even these few steps, of which several change everything, gain.
        assert row["stock_between"] > 2 * row["sent_between"] > 0 and not row["errors"], row
    assert 0 < tight.report["base_bytes"] <= 900_000 < roomy.report["base_bytes"]
    assert all(row["uncached"] > 0 and saving(row) < 2 for row in tight.rows(codec="delta"))
    assert "travelled whole because it had no base" in tight.outputs[0]
    assert "travelled whole" not in roomy.outputs[0]


def check_the_hook():
    def train(hooked):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300))
        for module in model[0], model:
            fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            mxcomm.fsdp.register(model, weights="delta" if hooked else None)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        for step in range(3):
            mxcomm.stats(reset=True)
            losses.append(model(gaussian(4, 300, seed=step + 7 * dist.get_rank())).float().square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    assert_same(train(hooked=False), train(hooked=True))
    sent = mxcomm.stats()["fsdp.all_gather"]
    assert (sent.codec, sent.calls) == ("delta", 3) and sent.raw_bytes > 6 * sent.encoded_bytes


def test_the_hook_takes_delta_with_no_warning(ranks):
    ranks(2).run(check_the_hook)


def gathers_seen_in_backward():
    model, seen = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), []
    for module in *model, model:
        fsdp.fully_shard(module)
    mxcomm.fsdp.register(model, weights="delta")

    def watch(layer, _):  # The hook runs among the kernels of the layer's backward pass.
        layer.weight.register_hook(lambda _: seen.append(mxcomm.stats()["fsdp.all_gather"].calls))

    for layer in model:
        layer.register_forward_pre_hook(watch)
    model(gaussian(4, 64).requires_grad_()).sum().backward()
    return seen, mxcomm.stats()["fsdp.all_gather"].calls


def test_a_prefetch_that_holds_the_host_waits_for_the_units_kernels(ranks):
    """Three gathers are forward's. FSDP's own order would give 5, 6 and 6."""
    assert ranks(2).run(gathers_seen_in_backward) == [([4, 5, 6], 6)] * 2
