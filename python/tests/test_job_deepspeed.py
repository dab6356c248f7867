"""Unchanged jobs of DeepSpeed, which runs on CPUs too. scripts/deepspeed_configs.py names the configs."""

from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import jobs
from jobs import SCRIPTS
from support import need_module, needs_gpu

need_module("deepspeed")

SAVED = ["1 saved", "1 bf16 optimizer saved", "2 saved", "3 saved"]
HALVES = ["0 fp16", "2 fp16", "3 fp16"]
UNANNOUNCED = ["0 unannounced", "1 bf16 optimizer unannounced", "1 fp16 wide unannounced", "2 unannounced"]
PACKINGS = ["0", "0 bf16", "1 scattered", "2 round robin", "2 oversized", "2 all-reduce", "2 scattered wide"]
PACKINGS += ["3 oversized", "3 all-reduce", "2 offload", "3 offload", "0 experts", "2 experts"]
ALL = [*SAVED, *HALVES, *UNANNOUNCED, *PACKINGS, "2 reduce"]
LOSSLESS = [*SAVED, "2 offload", "3 offload", "3 oversized", "2 experts"]
SMALL = ["--min-bytes", 256]


class Job(NamedTuple):
    ended: jobs.Ended
    seen: list


def run(folder, options, configs, ranks=2, device="cpu"):
    env = jobs.on_one_gpu if device == "cuda" else lambda _: {}
    script = SCRIPTS / "deepspeed_configs.py"
    ended = jobs.run(script, folder, device, *configs, options=options, ranks=ranks, env=env)
    return Job(ended, [torch.load(Path(folder, f"{rank}.pt")) for rank in range(ranks)])


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return run(tmp_path_factory.mktemp("stock"), None, ALL)


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    return run(tmp_path_factory.mktemp("rounded"), [*SMALL, "--exact", "head", "--exact", "lm_head"], ALL)


def errors(job, stock, config):
    ours, exact = (each.seen[0][config]["gradients"] for each in (job, stock))
    return {name: float((ours[name] - exact[name]).norm() / exact[name].norm()) for name in exact}


def assert_stock_bits(job, stock, configs):
    for ours, theirs in zip(job.seen, stock.seen, strict=True):
        for config in configs:
            assert [ours[config][key] == theirs[config][key] for key in ("digests", "weights")] == [True] * 2
    assert job.ended.compressed() == {("weights", "all_gather", "delta")}


def test_with_exact_gradients_a_run_and_its_checkpoints_have_the_stock_bits(stock, tmp_path):
    lossless = run(tmp_path, [*SMALL, "--compress", "gradients=none"], LOSSLESS)
    assert_stock_bits(lossless, stock, LOSSLESS)
    assert not lossless.ended.report["notes"]


@pytest.mark.parametrize("config", [name for name in ALL if name not in ("2 reduce", "2 round robin")])
def test_each_parameter_is_rounded_by_itself_unless_it_is_named(stock, rounded, config):
    found = errors(rounded, stock, config)
    assert found.pop("head.weight") < 0.01
    # The faint parameters would be lost in a group with their neighbours.
    assert 0.05 < max(found.values()) < 0.35, found
    assert rounded.seen[0][config]["weights"] == rounded.seen[1][config]["weights"]


def test_an_overflow_on_one_rank_skips_the_step_on_all(rounded):
    for seen in rounded.seen:
        assert [seen[config]["skipped"] for config in HALVES] == [(0, 1, True)] * len(HALVES)


def test_the_report_says_what_stayed_exact(stock, rounded):
    ended, reductions = rounded.ended, {("gradients", c, "mx4:16") for c in ("all_reduce", "reduce_scatter")}
    assert ended.compressed() == {*reductions, ("weights", "all_gather", "delta")}
    assert ended.rows(target="gradients", reason="a running sum that has been reduced before")
    assert max(errors(rounded, stock, "2 reduce").values()) == 0
    (note,) = ended.report["notes"]
    assert "no codec serves a reduce to one rank" in note
    assert ended.report["unmatched_patterns"] == ["lm_head"]


def test_nan_in_the_padding_of_three_ranks_reaches_no_gradient(tmp_path):
    configs = ["2 saved", "3 saved"]
    exact, ours = (run(tmp_path / name, how, configs, 3) for name, how in (("a", None), ("b", SMALL)))
    for config in configs:
        assert all(0.02 < error < 0.35 for error in errors(ours, exact, config).values())
        assert len({seen[config]["weights"] for seen in ours.seen}) == 1


def test_a_lossy_codec_for_weights_is_refused(tmp_path):
    program = SCRIPTS / "deepspeed_configs.py", tmp_path, "cpu", "2 saved"
    ended = jobs.run(*program, options=["--compress", "weights=int8:128"], fails=True)
    assert any("would round the model for good" in output for output in ended.outputs)


def test_the_trainer_of_transformers_learns_under_zero_3(tmp_path):
    from test_ddp_example import save_model

    save_model(tmp_path / "model")
    program = SCRIPTS / "language_model.py", "deepspeed", tmp_path / "model", 20, tmp_path / "out"
    ended = jobs.run(*program, options=SMALL, env=lambda _: {"DS_ACCELERATOR": "cpu"})
    assert float(ended.find(r"loss \S+ to (\S+),")) < float(ended.find(r"loss (\S+) to")) - 1
    assert ended.compressed() == {
        ("gradients", "reduce_scatter", "mx4:16"),
        ("weights", "all_gather", "delta"),
    }


@needs_gpu
def test_on_nccl_with_overlap(tmp_path):
    configs = ["2 saved", "3 saved", "3 fp16"]
    ways = {"stock": None, "lossless": [*SMALL, "--compress", "gradients=none"], "rounded": SMALL}
    exact, lossless, ours = (run(tmp_path / name, how, configs, 2, "cuda") for name, how in ways.items())
    assert_stock_bits(lossless, exact, configs)
    for config in configs:
        assert all(0.02 < error < 0.35 for error in errors(ours, exact, config).values())
    assert [seen["3 fp16"]["skipped"] for seen in ours.seen] == [(0, 1, True)] * 2
