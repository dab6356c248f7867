"""Unchanged jobs of Megatron-core, which runs only on GPUs."""

import concurrent.futures
import importlib.util
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import jobs
from jobs import SCRIPTS, saving
from support import needs_gpu

needs_megatron = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
pytestmark = [needs_gpu, needs_megatron]

DATA = ["ddp", "ddp-overlap", "sharded", "sharded-overlap", "coalesced", "float32-sum", "experts", "float16"]
MODEL = ["tp", "sp", "expert-tp", "pp", "interleaved", "ep", "ep-gathered"]
FOUR = ["replicas", "instances", "all"]
FINE, SMALL = "int8:128", ["--min-bytes", 256]
DIMENSIONS = ["--compress", f"tp={FINE},pp={FINE},ep={FINE}"]
EXCHANGES, NO_GRADIENTS = ["--compress", f"all_to_all={FINE}"], ["--compress", "gradients=none"]
PATTERNS = ["--exact", "output_layer", "--exact", "layers.1.mlp", "--exact", "lm_head"]
# Each job's options and cases. The longest come first.
ON_TWO = {
    "activations": ([*DIMENSIONS, *EXCHANGES, *NO_GRADIENTS, *SMALL], [*MODEL, "float32-sum"]),
    "lossless": ([*NO_GRADIENTS, *SMALL], [*DATA, *MODEL]),
    "observed": (["--observe", *DIMENSIONS, *SMALL], [*DATA, *MODEL]),
    "stock": (None, [*DATA, "passes", *MODEL]),
    "defaults": ([*PATTERNS, *SMALL], [*DATA, "passes"]),
    "exchanges": ([*EXCHANGES, *NO_GRADIENTS, *SMALL], ["float32-sum", "ep"]),
}
ON_FOUR = {"stock": (None, FOUR), "compressed": ([*DIMENSIONS, *SMALL], FOUR)}


class Job(NamedTuple):
    ended: jobs.Ended
    folder: Path

    def seen(self, case):
        return [torch.load(self.folder / f"{case}.{rank}.pt") for rank in range(len(self.ended.codes))]


def place(rank):
    """Megatron would compile its small fused functions, which takes longer than the jobs."""
    return jobs.on_one_gpu(rank) | {"TORCH_COMPILE_DISABLE": 1}


def run(folder, options, cases, ranks=2):
    ended = jobs.run(SCRIPTS / "megatron_gpt.py", folder, *cases, options=options, ranks=ranks, env=place)
    return Job(ended, folder)


def run_all(folder, table, ranks):
    """Runs eight ranks at a time. Returns a function that gives a job, or raises its error."""
    with concurrent.futures.ThreadPoolExecutor(8 // ranks) as pool:
        started = {name: pool.submit(run, folder / name, *job, ranks) for name, job in table.items()}
    return lambda name: started[name].result()


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("two"), ON_TWO, 2)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("four"), ON_FOUR, 4)


def pairs(finished, name, case):
    """Returns what each rank saw in a job, and in the stock one."""
    return zip(finished(name).seen(case), finished("stock").seen(case), strict=True)


def differing(ours, stock):
    """Megatron pads its checkpoints with unwritten memory, which here is NaN."""
    assert ours.keys() == stock.keys()
    return {name for name in stock if not torch.allclose(ours[name], stock[name], 0, 0, equal_nan=True)}


def error(ours, stock):
    ours, stock = (torch.cat([each.flatten().float() for each in side.values()]) for side in (ours, stock))
    return float((ours - stock).norm() / stock.norm())


def assert_stock_bits(ours, stock):
    assert (ours["losses"], ours["stepped"]) == (stock["losses"], stock["stepped"])
    for part in "probes", "gradients", "weights", "checkpoint":
        assert not differing(ours[part], stock[part]), part


@pytest.mark.parametrize("name", ["observed", "lossless"])
def test_without_a_codec_that_rounds_a_run_and_its_checkpoints_have_the_stock_bits(two, name):
    for case in *DATA, *MODEL:
        for ours, stock in pairs(two, name, case):
            assert_stock_bits(ours, stock)
    saved = two(name).seen("sharded")[0]["checkpoint"]
    assert any("word_embeddings" in key for key in saved) and any("exp_avg" in key for key in saved)
    ended = two(name).ended
    assert ended.compressed() == ({("weights", "all_gather", "delta")} if name == "lossless" else set())
    assert {row["target"] for row in ended.rows()} >= {"gradients", "weights", "tp", "pp", "ep"}
    assert not ended.report["notes"]


@pytest.mark.parametrize("case", DATA)
def test_gradients_are_rounded_but_for_the_parameters_that_are_named(two, case):
    (first, stock), (second, other) = pairs(two, "defaults", case)
    assert not differing(first["weights"], second["weights"])
    rounded = differing(first["gradients"], stock["gradients"])
    rounded |= differing(second["gradients"], other["gradients"])
    named = {name for name in stock["gradients"] if "word_embeddings" in name or "layers.1.mlp" in name}
    assert named and rounded == stock["gradients"].keys() - named
    # A small parameter that shared a scale with a large one would be lost.
    for name in rounded:
        assert error({name: first["gradients"][name]}, {name: stock["gradients"][name]}) < 0.3, name
    assert first["losses"] == pytest.approx(stock["losses"], rel=0.01)


def test_the_report_names_the_groups_and_the_patterns(two):
    ended = two("defaults").ended
    reductions = {("gradients", call, "mx4:16") for call in ("all_reduce", "reduce_scatter")}
    assert ended.compressed() == {*reductions, ("weights", "all_gather", "delta")}
    assert {row["group"] for row in ended.rows(reason="")} == {"dp (2)"}
    assert ended.report["unmatched_patterns"] == ["lm_head"] and not ended.report["notes"]


def test_an_overflow_on_one_rank_skips_the_step_on_all(two):
    for ours, stock in pairs(two, "defaults", "float16"):
        assert ours["stepped"] == stock["stepped"] == [True, False, True]
        assert all(weight.isfinite().all() for weight in ours["weights"].values())


def test_a_sum_that_is_reduced_after_each_pass_is_rounded_once(two):
    reason = "a running sum that has been reduced before"
    assert two("defaults").ended.row(target="gradients", reason=reason)["calls"] == 4  # two in each step
    for ours, stock in pairs(two, "defaults", "passes"):
        assert 0 < error(ours["gradients"], stock["gradients"]) < 0.1


@pytest.mark.parametrize("case", MODEL)
def test_of_a_dimensions_calls_only_activations_are_rounded(two, case):
    tokens = {"tokens", "gradients of tokens"}
    experts = {*tokens, "probabilities", "gradients of probabilities"}
    probes = {"tp": {"cross-entropy", "logits", "synchronized"}, "ep": experts, "ep-gathered": experts}
    probes |= dict.fromkeys(["sp", "expert-tp"], frozenset(["cross-entropy", "synchronized"]))
    for ours, stock in pairs(two, "activations", case):
        assert ours["probes"].keys() == probes.get(case, {"synchronized"})
        assert differing(ours["probes"], stock["probes"]) == tokens & ours["probes"].keys()
        assert 0 < error(ours["gradients"], stock["gradients"]) < 0.1
        assert ours["losses"] == pytest.approx(stock["losses"], rel=0.01)


def test_each_dimension_takes_its_codec(two):
    ended, gathers = two("activations").ended, ("all_gather", "reduce_scatter")
    calls = {"tp": ("all_reduce", *gathers), "pp": ("send",), "ep": ("all_to_all", *gathers)}
    expected = {(target, call, FINE) for target in calls for call in calls[target]}
    assert ended.compressed() == {*expected, ("weights", "all_gather", "delta")}
    assert all(saving(row) > 1.9 for row in ended.rows(codec=FINE))


def test_the_target_all_to_all_takes_tokens_and_no_probabilities_or_gradients(two):
    assert two("exchanges").ended.row(codec=FINE)["target"] == "all_to_all"
    for ours, stock in pairs(two, "exchanges", "ep"):
        assert differing(ours["probes"], stock["probes"]) == {"tokens", "gradients of tokens"}
    for name in "exchanges", "activations":
        for ours, stock in pairs(two, name, "float32-sum"):
            assert_stock_bits(ours, stock)


def test_a_gpt_learns_with_all_its_dimensions_compressed(four):
    targets = {target for target, _, _ in four("compressed").ended.compressed()}
    assert targets == {"gradients", "weights", "tp", "pp", "ep"}
    ours, stock = (torch.tensor(four(name).seen("all")[-1]["losses"]) for name in ("compressed", "stock"))
    before, after = stock[:2].mean(), stock[-2:].mean()
    print(f"loss {before:.4f} to {after:.4f}, and compressed to {ours[-2:].mean():.4f}")
    assert before - after > 0.5 and abs(ours[-2:].mean() - after) < 0.05 * (before - after)


def test_replicas_stay_equal(four):
    first, *others = (seen["weights"] for seen in four("compressed").seen("instances"))
    assert not any(differing(first, other) for other in others)
    for ours, stock in pairs(four, "compressed", "instances"):
        assert 0 < error(ours["gradients"], stock["gradients"]) < 0.2
    # Nothing synchronizes the norms of a tensor-parallel pair, so both must round their gradients alike.
    first, second, *_ = (seen["weights"] for seen in four("compressed").seen("replicas"))
    norms = {name for name in first if "layernorm" in name}
    assert norms and not norms & differing(first, second)


def test_a_lossy_codec_for_weights_is_refused(tmp_path):
    program, options = (SCRIPTS / "megatron_gpt.py", tmp_path, "sharded"), ["--compress", f"weights={FINE}"]
    ended = jobs.run(*program, options=options, env=place, fails=True)
    assert any(f"checkpoints would keep the rounding of {FINE}" in output for output in ended.outputs)


def test_an_unknown_release_stays_exact_with_a_note(tmp_path):
    script = """
        import runpy
        import megatron.core
        from megatron.core.tensor_parallel import mappings
        import mxcomm

        del mappings._ScatterToModelParallelRegion
        mxcomm.install(compress={"tp": "int8:128"}, min_bytes=256, report=sys.argv.pop())
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    arguments = (
        SCRIPTS / "megatron_gpt.py",
        tmp_path,
        "sharded-overlap",
        "sp",
        (report := tmp_path / "r.json"),
    )
    ended = jobs.run_text(script, *arguments, options=None, env=place).with_report(report)
    (note,) = ended.report["notes"]
    assert "Megatron's traffic stays exact" in note and "_ScatterToModelParallelRegion" in note
    assert ended.rows() and not ended.compressed()


def test_the_distributed_optimizer_sends_four_times_fewer_bytes(tmp_path):
    """The loopback carries only one job at a time here, and its counter covers steps 20 to 30."""
    stock, ours = (
        run(tmp_path / name, how, ["bytes"]).seen("bytes")[0] for name, how in [("a", None), ("b", [])]
    )
    sent = [seen["after"][0] - seen["before"][0] for seen in (stock, ours)]
    print(f"bytes {sent}, last losses {stock['losses'][-1]:.4f} and {ours['losses'][-1]:.4f}")
    print(f"stock's and our bytes by mxcomm.stats, from {ours['before'][1]} to {ours['after'][1]}")
    assert sent[0] > 4 * sent[1]
    fall = stock["losses"][0] - stock["losses"][-1]
    assert ours["losses"][-1] == pytest.approx(stock["losses"][-1], abs=0.1 * fall)
