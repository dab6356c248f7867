"""An unchanged TorchRec job."""

import pytest

import jobs
from jobs import SCRIPTS, saving
from support import need_module, needs_gpu
from test_job_frameworks import GRADIENTS, losses

need_module("torchrec")

CLICKS = SCRIPTS / "clicks.py"
COMPRESSED = {GRADIENTS, ("embeddings", "all_to_all", "mx4:8"), ("embeddings", "all_to_all", "mx4:16")}


def test_dlrm_is_observed_unchanged_and_learns_when_compressed():
    stock, observed, compressed = (
        jobs.run(CLICKS, "plain", "cpu", options=o) for o in (None, ["--observe"], [])
    )
    assert "mxcomm" not in CLICKS.read_text()
    assert observed.find("all (.*)") == stock.find("all (.*)")
    assert observed.report["advice"] == ["--compress gradients=mx4:16", "--compress embeddings=mx4:8"]
    assert compressed.compressed() == COMPRESSED
    assert losses(compressed)[1] < losses(compressed)[0] / 4
    ours = compressed.rows(target="embeddings")
    assert sum(row["stock_inside"] for row in ours) == observed.row(target="embeddings")["stock_inside"]
    assert min(map(saving, ours)) == pytest.approx(6.4)


def test_the_scripts_own_codecs_win():
    ended = jobs.run(CLICKS, "own_codecs", "cpu")
    assert ended.compressed() == {GRADIENTS}
    assert ended.report["unmatched_targets"] == ["weights", "embeddings"]
    assert "its own codecs" in ended.report["notes"][0]


@needs_gpu
def test_a_collection_compresses_its_exchanges_and_keeps_its_replicas_exact():
    ended = jobs.run(CLICKS, "collection", "cuda:0", ranks=4, env=jobs.on_one_gpu)
    assert ended.compressed() == COMPRESSED
    assert losses(ended)[1] < losses(ended)[0] / 4
