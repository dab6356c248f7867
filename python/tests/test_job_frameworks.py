"""Unchanged jobs of training frameworks, and scripts with hooks of their own."""

import pytest

import jobs
from jobs import SCRIPTS, saving
from support import need_module

GRADIENTS = "gradients", "all_reduce", "mx4:16"


def losses(ended):
    return float(ended.find(r"loss (\S+) to")), float(ended.find(r"loss \S+ to (\S+),"))


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_framework_learns_with_compressed_gradients(framework, tmp_path):
    for module in "transformers", "accelerate", "lightning":
        need_module(module)
    from test_ddp_example import save_model

    save_model(tmp_path / "model")
    script = SCRIPTS / "language_model.py"
    ended = jobs.run(
        script, framework, tmp_path / "model", 20, tmp_path / "out", env=lambda _: {"TORCHELASTIC_RUN_ID": 1}
    )
    before, after = losses(ended)
    assert "mxcomm" not in script.read_text()
    assert after < before - 1
    assert ended.compressed() == {GRADIENTS}
    assert ended.row(target="gradients")["calls"] == 20
    assert saving(ended.row(target="gradients")) > 7


@pytest.mark.parametrize(
    ("way", "least", "most", "note"),
    [
        ("late", 1e-3, 0.01, "its own DDP hook, bf16_compress_hook"),
        ("builtin", 1e-4, 1e-3, "its own DDP hook, fp16_compress_hook"),
        ("fsdp2", 0.05, 0.2, "FSDP's all_reduce is made by __main__"),
        ("pickle", 0.05, 0.2, None),
        ("join", 0.05, 0.2, None),
        ("compile", 0.05, 0.2, None),
    ],
)
def test_the_scripts_own_hook_wins_and_ours_leaves_no_trace(way, least, most, note):
    ended = jobs.run(SCRIPTS / "hooks.py", way)
    assert least < float(ended.find(r"error (\S+)")) < most
    assert [note in text for text in ended.report["notes"]] == [True] * bool(note)
    assert not note or note in ended.outputs[0].partition("error")[0]


@pytest.mark.parametrize("options", [["--observe"], ["--min-bytes", "0"]])
def test_odd_tensors_and_every_other_call_pass_as_they_are(options):
    ended = jobs.run(SCRIPTS / "odd.py", options=options)
    assert not ended.compressed()
    sent = {row["call"]: row["sent_inside"] for row in ended.rows(reason="no target has this call")}
    assert [sent[call] for call in ("reduce", "gather", "scatter")] == [400] * 3
