"""Traffic that no adapter knows, to which the user gives a codec; and coalesced collectives."""

import json

import pytest

import jobs
from jobs import SCRIPTS, saving
from support import needs_gpu

NAMES = "@outer_step=rot4, @with_others()=rot4, @on_one_rank=rot3, @coalesced=rot4, @Server.publish=delta"


def run(device, options):
    env = jobs.on_one_gpu if device != "cpu" else lambda rank: {"MXCOMM_DOMAIN": rank}
    ended = jobs.run(SCRIPTS / "outer.py", device, options=options, env=env)
    return ended, [json.loads(output.partition("errors: ")[2].splitlines()[0]) for output in ended.outputs]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_named_traffic_takes_its_codec_and_all_else_is_exact(device):
    ended, errors = run(device, ["--compress", NAMES, "--compress", "mine=rot4"])
    for own in errors:
        rounded = {"outer step", "traffic", "gradients by hand"}
        rounded |= {name for name in own if name.startswith("coalesced") and not name.endswith("small")}
        assert {name for name, error in own.items() if error} == rounded and len(rounded) >= 9
        assert all(0.05 < own[name] < 0.17 for name in rounded)
    assert saving(ended.row(target="@outer_step")) > 7
    assert saving(ended.row(target="@Server.publish", codec="delta")) > 7
    assert ended.row(target="@Server.publish", call="all_reduce")["reason"].startswith("delta serves only")


def test_the_report_lists_uncovered_traffic_by_function_with_its_option():
    ended, errors = run("cpu", ["--observe"])
    assert not any(errors[0].values())
    assert ended.row(function="outer_step")["calls"] == 3
    assert ended.row(function="publish")["option"] == "--compress @publish=delta"
    assert ended.row(function="coalesced", call="all_reduce")["calls"] == 4
    assert "--compress @outer_step=int8:128" in ended.outputs[0]
    assert not ended.row(call="all_reduce", reason="under --min-bytes")["option"]
