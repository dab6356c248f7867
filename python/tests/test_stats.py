"""Statistics, options and saved traffic."""

import json
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import mxcomm
from support import ROOT, assert_same, gaussian, lacking, round_trip


def pooled_step(dtype=torch.float32, scale=1.0):
    x = (gaussian(64, 256, dtype=dtype) * scale).requires_grad_()
    mxcomm.pooled_all_to_all(x, [32, 32], [256, 256]).backward(gaussian(32, 512, seed=1, dtype=dtype))


def count_steps(dtype, scale):
    for _ in range(3):
        pooled_step(dtype, scale)
    result = mxcomm.stats(reset=True)
    assert not mxcomm.stats()
    return result


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1), (torch.float32, 1e-30), (torch.bfloat16, 1)]
)
def test_bytes_and_error_by_collective(ranks, dtype, scale):
    stats = ranks(2).run(count_steps, dtype, scale)[1]
    values, error = 3 * 32 * 256, pytest.approx(0.11, abs=0.01)
    raw, kernel = values * dtype.itemsize, mxcomm.kernel()
    assert stats == {
        "pooled_all_to_all.forward": mxcomm.CollectiveStats(3, raw, values * 5 // 8, error, "mx4:8", kernel),
        "pooled_all_to_all.backward": mxcomm.CollectiveStats(
            3, raw, values * 9 // 16, error, "mx4:16", kernel
        ),
    }
    assert str(stats).splitlines()[2].split()[:4] == ["pooled_all_to_all.forward", "3", f"{raw:,}", "15,360"]


def check_sampling():
    def error_after(*tensors, every):
        mxcomm.configure(sample_every=every)
        for x in tensors:
            mxcomm.all_to_all(x)
        return mxcomm.stats(reset=True)["all_to_all.forward"].rel_error

    exact, noisy = torch.ones(64, 64), gaussian(64, 64)
    assert error_after(noisy, every=0) is None
    assert error_after(exact, noisy, exact, every=2) == 0
    assert error_after(exact, exact, noisy, every=2) == pytest.approx(0.055, abs=0.005)
    assert error_after(exact * torch.nan, exact * 0, noisy, every=1) == pytest.approx(0.11, abs=0.01)


def test_error_is_sampled_as_often_as_asked(ranks):
    ranks(2).run(check_sampling)


def compressed_calls(calls, dtype=torch.float32, **settings):
    """Says for each call and sender whether its message, of 1 row or of 3, was compressed."""
    mxcomm.configure(**settings)
    rows = [1, 3]
    blocks = [gaussian(count, 32, seed=count, dtype=dtype) for count in rows]
    found = []
    for _ in range(calls):
        y = mxcomm.all_to_all(blocks[dist.get_rank()].repeat(2, 1), rows).detach()
        found.append([not torch.equal(got, sent) for got, sent in zip(y.split(rows), blocks, strict=True)])
        expected = [
            round_trip(b, "mx4:8") if lossy else b for b, lossy in zip(blocks, found[-1], strict=True)
        ]
        assert_same(y, torch.cat(expected))
    stats = mxcomm.stats()["all_to_all.forward"]
    assert (stats.encoded_bytes == stats.raw_bytes) == (not found[-1][dist.get_rank()])
    return found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 2}, [[False, False], [False, False], [True, True]]),
        ({"enabled": False}, [[False, False]]),
        ({"enabled": False, "dtype": torch.bfloat16}, [[False, False]]),
        ({"min_bytes": 384}, [[False, True]]),
        ({"min_bytes": 385}, [[False, False]]),
    ],
)
def test_options(ranks, settings, expected):
    assert ranks(2).run(compressed_calls, len(expected), **settings) == [expected] * 2


@pytest.mark.parametrize("settings", [{"warmup": -1}, {"min_bytes": "4KiB"}, {"enabled": "false"}])
def test_a_bad_option_changes_nothing(settings):
    before = mxcomm.configure(sample_every=7)
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        mxcomm.configure(sample_every=8, **settings)
    assert mxcomm.configure() == before


def save_steps(folder, dtype=torch.float32, **options):
    if dist.get_rank() == 1:
        mxcomm.save_traffic(folder, **options)
    for _ in range(3):
        pooled_step(dtype)
    return mxcomm.stats()


def test_saved_traffic_is_what_was_sent(ranks, tmp_path):
    folder = tmp_path / "new"
    ranks(2).run(save_steps, folder, torch.bfloat16, calls=2, max_bytes=10 * 512 + 100)
    assert sorted(path.name for path in folder.iterdir()) == [
        f"pooled_all_to_all.{way}.rank1.{call}.safetensors"
        for way in ("backward", "forward")
        for call in (0, 1)
    ]
    saved = safetensors.torch.load_file(folder / "pooled_all_to_all.backward.rank1.1.safetensors")
    assert_same(saved, {"pooled_all_to_all.backward": gaussian(32, 512, seed=1).bfloat16()[:10, :256]})


def test_the_savings_command_agrees_with_the_job(ranks, tmp_path):
    if not shutil.which("go"):
        lacking("Go")
    live = ranks(2).run(save_steps, tmp_path)[1]["pooled_all_to_all.forward"]
    command = [
        "go",
        "run",
        "./cmd/mxcomm",
        "savings",
        "--json",
        "--codec",
        "mx4:8",
        *tmp_path.glob("*forward*"),
    ]
    [row] = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert (3 * row["raw_bytes"], 3 * row["encoded_bytes"]) == (live.raw_bytes, live.encoded_bytes)
    assert row["rel_error"] == pytest.approx(live.rel_error)


def check_lost_folder(folder):
    own = folder / str(dist.get_rank())
    mxcomm.save_traffic(own)
    own.rmdir()
    with pytest.warns(UserWarning, match="could not save"):
        mxcomm.all_to_all(torch.ones(4, 8))


def test_a_failure_to_save_does_not_stop_the_job(ranks, tmp_path):
    ranks(2).run(check_lost_folder, tmp_path)


def profiled_ranges():
    x, whole = torch.ones(64), torch.empty(64 * dist.get_world_size())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    mxcomm.ddp.register(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mxcomm.all_reduce(x, async_op=True).wait()
        mxcomm.all_gather_into_tensor(whole, x)
        mxcomm.reduce_scatter_tensor(x, whole)
        mxcomm.all_to_all_single(torch.empty_like(x), x)
        mxcomm.all_to_all(model(x)).sum().backward()
    return {event.name for event in profile.events() if event.name.startswith("mxcomm")}


def test_every_call_is_a_named_range_in_the_profiler(ranks):
    calls = ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "ddp"]
    expected = {f"mxcomm::{name}" for name in [*calls, "all_to_all.forward", "all_to_all.backward"]}
    assert ranks(2).run(profiled_ranges) == [expected] * 2
