"""If a release lacks a private name that an adapter needs, the job runs exact, and its report says why."""

import functools

import pytest

import jobs
from jobs import PARALLEL, SCRIPTS

SMALL = ["--depth", 1, "--width", 128, "--steps", 2, "--tokens", 1024]
DIGEST = r"digest (\w+)"


@functools.cache
def stock_digest(kind):
    return jobs.run(PARALLEL, kind, *SMALL, options=None).find(DIGEST)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ddp", "_ddp_init_helper"),  # These functions are wrapped when mxcomm is installed.
        ("ddp", "_update_default_pg"),
        ("fsdp1", "_all_gather_flat_param"),
        ("fsdp2", "foreach_reduce"),
        ("tensor", "redistribute_local_tensor"),
        ("fsdp2", "all_gather_comm"),  # This is an argument of one.
        ("fsdp1", "_numels_with_padding"),  # These attributes are first read during a call.
        ("fsdp2", "padded_sharded_param_size"),
        ("fsdp1", "_all_handles"),  # These are read when a model starts.
        ("fsdp2", "_get_fsdp_state"),
    ],
)
def test_a_private_name_has_changed(kind, name, tmp_path):
    report = tmp_path / "report.json"
    ended = jobs.run(SCRIPTS / "renamed.py", name, report, PARALLEL, kind, *SMALL, options=None)
    ended = ended.with_report(report)
    assert ended.find(DIGEST) == stock_digest(kind)
    assert not ended.compressed()
    assert any("stays exact" in note and name in note for note in ended.report["notes"]), ended.report[
        "notes"
    ]
