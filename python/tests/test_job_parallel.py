"""Unchanged jobs in each kind of parallelism."""

import json

import pytest

import jobs
from jobs import PARALLEL, SCRIPTS, saving
from support import needs_gpu

SMALL = ["--depth", 2, "--width", 128, "--steps", 8]
ACTIVATIONS = ["--compress", "tp=int8:128", "--compress", "pp=int8:128", "--compress", "weights=int8:128"]
REDUCED, SCATTERED = (("gradients", call, "mx4:16") for call in ("all_reduce", "reduce_scatter"))
GATHERED = "weights", "all_gather", "int8:128"
COMPRESSED = {
    "ddp": {REDUCED},
    "replicate": {REDUCED},
    "fsdp1": {SCATTERED, GATHERED},
    "fsdp2": {SCATTERED, GATHERED},
    "hsdp1": {SCATTERED, GATHERED, REDUCED},
    "hsdp2": {SCATTERED, GATHERED, REDUCED},
    "tensor": {("tp", "all_reduce", "int8:128")},
    "sequence": {("tp", "all_gather", "int8:128"), ("tp", "reduce_scatter", "int8:128")},
    "pipeline": {("pp", "send", "int8:128")},
}
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def place(device):
    return jobs.on_one_gpu if device == "cuda" else lambda rank: {"MXCOMM_DOMAIN": f"host{rank % 2}"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", COMPRESSED)
def test_a_script_is_observed_unchanged_and_learns_alike_when_compressed(kind, device):
    large = ["--tokens", 1 << 17] if (kind, device) == ("pipeline", "cuda") else ["--tokens", 1024]
    program = PARALLEL, kind, *SMALL, *large, "--device", device
    stock, observed, compressed = (
        jobs.run(*program, options=options, ranks=4 if "hsdp" in kind else 2, env=place(device))
        for options in (None, ["--observe", *ACTIVATIONS], ACTIVATIONS)
    )
    assert "mxcomm" not in PARALLEL.read_text()
    assert observed.find(r"digest (\w+)") == stock.find(r"digest (\w+)") != compressed.find(r"digest (\w+)")
    before, after = (float(stock.find(pattern)) for pattern in (r"loss (\S+)", r"loss \S+ to (\S+),"))
    assert float(compressed.find(r"loss \S+ to (\S+),")) == pytest.approx(after, abs=0.05 * (before - after))

    assert not observed.compressed()
    assert compressed.compressed() == COMPRESSED[kind]
    # No rounding of weights is known to be safe.
    advised = {f"--compress {t}={'delta' if t == 'weights' else codec}" for t, _, codec in COMPRESSED[kind]}
    assert set(observed.report["advice"]) == advised
    for target, call, codec in COMPRESSED[kind]:
        row, seen = (
            compressed.row(target=target, call=call, reason=""),
            observed.row(target=target, call=call, reason="observed"),
        )
        assert saving(row) > (7 if codec == "mx4:16" else 3.7)
        assert (row["calls"], saving(seen)) == (seen["calls"], 1)
        for field in "stock_inside", "stock_between":
            assert row[field] == pytest.approx(seen[field], rel=0.001)
        assert 0.003 < seen["errors"]["int8:128"] < 0.02 < 0.09 < seen["errors"]["mx4:16"] < 0.15
        assert seen["seconds"] or kind == "pipeline"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2", "tensor"])
def test_losses_norms_and_checkpoints_pass_through_no_codec(kind, device, tmp_path):
    where = "cuda:0" if device == "cuda" else device
    ended = jobs.run(SCRIPTS / "exact.py", kind, tmp_path, where, options=ACTIVATIONS, env=place(device))
    assert ended.compressed() == COMPRESSED[kind]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["tensor", "resharded"])
def test_mixed_precision_recomputation_compiling_and_accumulation_go_together(way, device):
    where = device.replace("cuda", "cuda:0")
    ended = jobs.run(SCRIPTS / "mixed.py", way, where, options=ACTIVATIONS, ranks=4, env=place(device))
    assert 0.05 < float(ended.find(r"error (\S+)")) < 0.15
    assert ended.compressed() == COMPRESSED["fsdp2"] | COMPRESSED.get(way, set())


@pytest.mark.parametrize("kind", ["ddp", "replicate", "fsdp1", "nosh1", "hsdp1", "fsdp2", "hsdp2"])
def test_vectors_and_named_parameters_stay_exact(kind):
    options = ["--exact", "head", "--exact", "body.*1.w*", "--exact", "lm_head", "--min-bytes", "1KiB"]
    options += ["--compress", "weights=int8:128"]
    ended = jobs.run(SCRIPTS / "parameters.py", kind, options=options, ranks=4, env=jobs.two_hosts)
    exact, named = json.loads(ended.find("exact: (.*)")), ["body.1.weight", "head.weight", "head.bias"]
    assert exact["gradients"] == named
    rounded = [] if kind in ("ddp", "replicate", "nosh1") else ["body.0.weight", "tail.weight"]
    assert len(exact["weights"]) == 8 - len(rounded) and not set(rounded) & set(exact["weights"])
    assert ended.report["unmatched_patterns"] == ["lm_head"]


@pytest.mark.parametrize("device", DEVICES)
def test_calls_by_hand_are_rounded_only_where_they_carry_activations(device):
    options = ["--compress", "cp=int8:128,all_to_all=int8:128"]
    ended = jobs.run(
        SCRIPTS / "calls.py", device.replace("cuda", "cuda:0"), options=options, env=place(device)
    )
    exact = {
        "max",
        "small",
        "vector",
        "float64",
        "other group",
        "counts",
        "all_to_all outside a pass",
        "broadcast",
        "outside a pass",
        "small batch",
    }
    for output in ended.outputs:
        errors = json.loads(output.partition("errors: ")[2].splitlines()[0])
        assert {name for name, error in errors.items() if error == 0} == exact
        assert len(errors) > 17 and max(errors.values()) < 0.012
    assert ended.row(target="all_to_all", reason="")["stock_between"] == 253 * 128 * 4
    assert ended.report["unmatched_targets"] == ["gradients", "weights", "embeddings"]


@needs_gpu
def test_gpus_of_one_domain_stay_exact_unless_the_target_is_named():
    def env(rank):
        return jobs.on_one_gpu(rank) | {"MXCOMM_DOMAIN": "one"}

    program = PARALLEL, "fsdp2", *SMALL, "--device", "cuda"
    ended = jobs.run(*program, options=["--compress", "weights=int8:128"], env=env)
    assert ended.compressed() == {GATHERED}
    assert "one domain" in ended.row(target="gradients")["reason"]
    assert ended.report["advice"] == ["--compress weights=none", "--compress gradients=none"]
