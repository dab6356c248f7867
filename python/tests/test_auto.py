import json
import logging
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mxcomm
from mxcomm._policy import hardware
from support import ROOT, assert_same, gaussian, lacking, needs_gpu, round_trip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A PATH with the mxcomm command on it."""
    folder = tmp_path_factory.mktemp("bin")
    if shutil.which("go"):
        subprocess.run(["go", "build", "-buildvcs=false", "-o", folder, "./cmd/mxcomm"], cwd=ROOT, check=True)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def within(environment, function, *args):
    with mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}):
        return function(*args)


def check_exchange(name, rows, width, near, far=None, device="cpu"):
    """Checks that what ranks 0 and 1 swap passed through `near`, and what others send through `far`."""
    rank, size = dist.get_rank(), dist.get_world_size()
    out = torch.empty(size * rows, width, device=device)
    mxcomm.all_to_all_single(out, gaussian(size * rows, width, seed=rank).to(device), codec=name)
    for peer, got in enumerate(out.cpu().chunk(size)):
        codec = "none" if peer == rank else near if peer + rank == 1 else far
        assert_same(got, round_trip(gaussian(size * rows, width, seed=peer).chunk(size)[rank], codec))


def write_plan(file):
    """Saves a job of three ranks with a plan that no measurement would give."""
    codecs = [("none", 4, 0), ("bf16", 2, 0.002), ("int8:32", 1.125, 0.005)]
    codecs += [("mx4:8", 0.625, 0.108), ("mx4:32", 0.53, 0.112)]
    choices = [(0, 0, "bf16"), (1, 0, "int8:32"), (1, 1000, "mx4:32")]
    job = {
        "version": 1,
        "hosts": [{"name": "a"}, {"name": "b"}],
        "ranks": [{"host": 0}, {"host": 0}, {"host": 1}],
        "links": [
            {"class": "host", "bandwidth": 1e7, "pairs": [["0", "1"]]},
            {"class": "network", "bandwidth": 1e6, "pairs": [["0-1", "2"]]},
        ],
        "codecs": [
            {"name": name, "bytes_per_value": size, "error": error, "encode": 1e10, "decode": 1e10}
            for name, size, error in codecs
        ],
        "plans": [
            {"max_error": 0.12, "choices": [{"link": i, "min_values": n, "codec": c} for i, n, c in choices]}
        ],
    }
    file.write_text(json.dumps(job))
    return file


def follow_pinned_plan():
    check_exchange("auto", 16, 64, "bf16", "mx4:32")
    check_exchange("auto", 15, 64, "bf16", "int8:32")
    check_exchange("auto", 100, 40, "bf16", "mx4:8")  # Fewer bytes than groups of 32, filled.
    check_exchange(" Auto:1% ", 64, 128, "int8:32", "int8:32")  # Planned from the file's speeds.
    check_exchange("auto:0", 16, 64, "none", "none")
    total = gaussian(3 * 4096, seed=dist.get_rank())
    mxcomm.all_reduce(total, codec="auto")
    return total


def test_a_pinned_plan_is_followed(ranks, path, tmp_path):
    plan = write_plan(tmp_path / "plan.json")
    before = plan.read_text()
    totals = ranks(3).run(within, {"PATH": path, "MXCOMM_AUTO_PLAN": plan}, follow_pinned_plan)
    exact = sum(gaussian(3 * 4096, seed=rank) for rank in range(3))
    assert 0.1 < (totals[0] - exact).norm() / exact.norm() < 0.2
    assert all(torch.equal(total, totals[0]) for total in totals)
    assert plan.read_text() == before


def chosen(name, values, device="cpu", group=None):
    """Returns the codec of a message of this many values between two ranks."""
    x = torch.zeros(2 * values, device=device)
    mxcomm.all_to_all_single(torch.empty_like(x), x, group=group, codec=name)
    return mxcomm.stats()["all_to_all_single"].codec


def measure_and_exchange(device):
    with mock.patch.object(logging.getLogger("mxcomm"), "log") as info:
        codec = chosen("auto", 512 * 512, device)
    assert mxcomm.stats()["all_to_all_single"].calls == 1
    check_exchange("auto", 512, 512, codec, device=device)
    return [chosen("auto", 1 << power, device) for power in range(22)], info.call_count


@pytest.mark.parametrize(
    ("backend", "device", "link"),
    [("gloo", "cpu", "host"), pytest.param("nccl", "cuda:0", "network", marks=needs_gpu)],
)
def test_a_measured_plan_is_saved_and_repeated(ranks, path, tmp_path, backend, device, link):
    plan = tmp_path / "plan.json"
    environment = {"PATH": path, "MXCOMM_AUTO_PLAN": plan, "MXCOMM_AUTO_MAX_ERROR": "0.01"}
    (first, explained), (second, _) = ranks(2, backend).run(within, environment, measure_and_exchange, device)
    saved = plan.read_text()
    job = json.loads(saved)
    assert [entry["class"] for entry in job["links"] if entry["measured"]] == [link]
    assert [entry["max_error"] for entry in job["plans"]] == [0.01]
    assert explained == len(job["plans"][0]["choices"])
    assert first == second and not any(codec.startswith("mx4") for codec in first)
    assert ranks(2, backend).run(within, environment, measure_and_exchange, device)[1][0] == first
    assert plan.read_text() == saved


def resolve_on_subgroup():
    group = dist.new_group([0, 2])
    return None if dist.get_rank() == 1 else chosen("auto:0", 1 << 20, group=group)


def test_a_subgroup_has_its_own_file(ranks, path, tmp_path):
    environment = {"PATH": path, "MXCOMM_AUTO_PLAN": write_plan(tmp_path / "plan.json")}
    assert ranks(3).run(within, environment, resolve_on_subgroup) == ["none", None, "none"]
    (own,) = tmp_path.glob("plan-ranks-*.json")
    assert len(json.loads(own.read_text())["ranks"]) == 2


def resolve_fp8(archs):
    describe, rank = hardware.describe, dist.get_rank()

    def with_gpu(device):
        devices = [{"host": 0, "index": rank, "uuid": str(rank), "arch": archs[rank]}]
        return json.dumps(json.loads(describe(device)) | {"devices": devices})

    with mock.patch.object(hardware, "describe", with_gpu):
        return chosen("FP8:16", 64)


@pytest.mark.parametrize(
    ("archs", "codec"), [(["gfx942", "gfx942"], "e4m3fnuz:16"), (["gfx942", "sm_90"], "e4m3fn:16")]
)
def test_fp8_follows_the_devices(ranks, path, archs, codec):
    assert ranks(2).run(within, {"PATH": path}, resolve_fp8, archs) == [codec] * 2


def fail(name, on_second):
    with (
        mock.patch.dict(os.environ, on_second if dist.get_rank() else {}),
        pytest.raises((ValueError, RuntimeError)) as caught,
    ):
        check_exchange(name, 1, 8, "none")
    check_exchange("none", 1, 8, "none")  # The group still works.
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "plan", "on_second", "words"),
    [
        ("auto", "three.json", {}, "a plan for 3 ranks, and the group has 2"),
        ("auto", "broken.json", {}, "cut short"),
        ("auto", "nowhere/plan.json", {}, "cannot write"),
        ("auto:lots", "new.json", {}, "is not a fraction"),
        ("automatic", "new.json", {}, "unknown format"),
        ("fp8:3", "new.json", {}, "fp8:3"),
        ("auto", "new.json", {"MXCOMM_AUTO_MAX_ERROR": "0.5"}, "0.5"),
        ("auto", "new.json", {"MXCOMM_KERNEL": "abacus"}, "failed on rank 1"),
    ],
)
def test_every_rank_learns_of_a_bad_setting(ranks, path, tmp_path, name, plan, on_second, words):
    write_plan(tmp_path / "three.json")
    (tmp_path / "broken.json").write_text("{")
    environment = {"PATH": path, "MXCOMM_AUTO_PLAN": tmp_path / plan}
    for message in ranks(2).run(within, environment, fail, name, on_second):
        assert words in message
    assert sorted(file.name for file in tmp_path.iterdir()) == ["broken.json", "three.json"]


def test_the_probe_is_pointed_to_the_rocm_libraries_that_pytorch_loaded(tmp_path):
    folder = tmp_path / "site packages"
    folder.mkdir()
    (source := folder / "empty.c").write_text("")
    names = {"MXCOMM_HIP_LIBRARY": "libamdhip64.so.7", "MXCOMM_ROCM_SMI_LIBRARY": "libamd_smi.so.26"}
    if not shutil.which("cc"):
        lacking("a C compiler")
    for name in names.values():
        subprocess.run(["cc", "-shared", "-o", folder / name, source], check=True)
    code = (
        "import ctypes, json, sys, torch; from mxcomm._compat import rocm; assert not rocm.environment();"
        "[ctypes.CDLL(path) for path in sys.argv[1:]]; torch.version.hip = '7';"
        "print(json.dumps(rocm.environment()))"
    )
    found = subprocess.check_output(
        [sys.executable, "-c", code, *(folder / name for name in names.values())], cwd=ROOT / "python"
    )
    assert json.loads(found) == {variable: str(folder / name) for variable, name in names.items()}
