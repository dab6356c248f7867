"""Peer memory on GPUs. Without one, CPU tensors take that route on the stand-in driver."""

import contextlib
import ctypes
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import mxcomm
import test_feedback
from mxcomm._compat import timeouts
from mxcomm._core import group
from mxcomm._links.backend import BackendLink
from mxcomm._native import peer_gpu, tensors
from mxcomm._native.plan import Rounds
from support import ROOT, Ranks, assert_same, gaussian, lacking, needs_gpu, round_trip, route
from test_all_to_all import CODECS, check_pooled, check_splits
from test_levels import check_reductions
from test_reduce import check_all_reduce, check_halves, check_many_in_flight


def handle_errors(mode):
    """With "2" a failed call writes NaN and the next one raises. With None it ends the process."""
    os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
    if mode is not None:
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = mode


def use_stand_in(library):
    os.environ["MXCOMM_TEST_ANY_MEMORY"] = "1"
    ctypes.CDLL(library)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def start(request, tmp_path_factory):
    """`start(size)` gives new ranks, whose `run(function, domains, ...)` takes the route."""
    device = request.param
    if device == "cpu":
        if not (shutil.which("go") and shutil.which("c++")):
            lacking("go and c++")
        command = ["go", "run", "./internal/gpu/driver/drivertest/path"]
        stand_in = subprocess.check_output(command, cwd=ROOT, text=True).strip()
        # Go reads the environment that a process started with, but takes a driver that is already loaded.
        library = str(tmp_path_factory.mktemp("driver") / "driver.so")
        flags = "-Wl,-soname,libcuda.so.1,--no-as-needed"
        subprocess.run(["c++", "-shared", flags, stand_in, "-o", library], check=True)

    @contextlib.contextmanager
    def started(size, error_handling="2"):
        with contextlib.closing(Ranks(size, "gloo" if device == "cpu" else "nccl")) as job:
            if device == "cpu":
                job.run(use_stand_in, library)
            job.run(handle_errors, error_handling)

            def run(function, hosts="a" * size, *args, without=None):
                return job.run(mapped, function, hosts, device, *args, without=without)

            run.processes = job.processes
            yield run

    return started


def mapped(function, hosts, device, *args):
    """Calls the function with short rounds, and makes sure that its calls took the route."""
    mxcomm.configure(route="peer", domain=hosts[dist.get_rank()])
    with contextlib.ExitStack() as patches:
        if device == "cpu":
            patches.enter_context(route(collectives=True))
            patches.enter_context(mock.patch.object(tensors, "locate", lambda _: (1, dist.get_rank())))
        short = Rounds(1 << 20, 0, 4096, apart=True)
        patches.enter_context(mock.patch.object(peer_gpu, "Rounds", return_value=short))
        runs = mock.patch.object(peer_gpu.GpuPeers, "run", autospec=True, side_effect=peer_gpu.GpuPeers.run)
        spy = patches.enter_context(runs)
        result = function(device, *args)
        assert spy.called
        return result


def check_collectives(device):
    draw, size = random.Random(1), dist.get_world_size()
    for codec in CODECS:
        options = {"codec": codec, "device": device, "async_op": draw.random() < 0.5}
        batch = [draw.choice([0, 1, 5, 40]) for _ in range(size)]
        dims = [draw.choice([0, 1, 12, 64, 300]) for _ in range(size)]
        check_pooled(batch, dims, backward_codec=codec, **options)
        splits = [[draw.choice([0, 3, 40]) for _ in range(size)] for _ in range(size)]
        check_splits(splits, [draw.choice([9, 300])], dtype=torch.bfloat16, **options)
        if not codec.endswith("row"):
            check_all_reduce(draw.choice([0, 7, 30_001]), **options)
            check_halves(draw.choice([1, 9_001]), dtype=torch.float16, **options)
    numbers = torch.arange(size, device=device)  # No kernel reads these, so the backend moves them.
    mxcomm.all_to_all_single(received := torch.empty_like(numbers), numbers)
    assert received.tolist() == [dist.get_rank()] * size


def check_stochastic_draws(device):
    results = []
    for name in "peer", "network":
        mxcomm.configure(route=name)
        group.member(None)._counts.clear()
        mxcomm.all_reduce(x := gaussian(30_000).to(device), codec="mx4:16:stochastic=5")
        results.append(x)
    assert_same(*results)


def check_levels(device, hosts):
    for values, codec in (9, "mx4:16"), (5003, "mx4:16"), (3000, "rot4"):
        check_reductions(hosts, values, codec, torch.bfloat16, device)
    check_splits([[2] * len(hosts)] * len(hosts), [40], device=device)


def check_mismatches(device):
    rank, x = dist.get_rank(), torch.ones(12, 16, device=device)
    with pytest.raises(mxcomm.MismatchError, match="codec is int8:8 on rank 0 and int8:16 on rank 1"):
        mxcomm.all_to_all(x, codec="int8:16" if rank else "int8:8")
    assert_same(mxcomm.all_to_all(x).detach(), x)
    # These take the same bytes, and only the GPU compares a known kind of call.
    assert mxcomm.all_to_all(x.view(6 if rank == 2 else 12, -1)).isnan().all()
    with pytest.raises(RuntimeError, match="two ranks disagree on the shape of a split"):
        mxcomm.all_to_all(x)


def test_results_are_those_of_the_other_routes(start):
    with start(3) as run:
        run(check_collectives)
        run(check_stochastic_draws)
        run(check_many_in_flight)
        run(test_feedback.check_resume)
        run(check_levels, "aba", "aba")
        run(check_mismatches)


def check_dry_run(device):
    """With equal splits a rank of the fake group receives what it sends. Others must not fail."""
    fake = dist.new_group(backend="fake")
    x = gaussian(64, 300).to(device)
    assert_same(mxcomm.all_to_all(x, group=fake).detach(), round_trip(x, "mx4:8"))
    for _ in range(2):
        mxcomm.all_to_all(x, [60, 0], [1, 63], group=fake).cpu()
        mxcomm.all_reduce(torch.ones(30_001, device=device), group=fake)


def check_new_against_known(device):
    x = torch.ones(64, device=device)
    mxcomm.all_reduce(x)
    with pytest.raises(RuntimeError, match="its call differs from that of rank"):
        mxcomm.all_reduce(x, codec="int8" if dist.get_rank() else "mx4:16")
        assert x.isnan().all()
        mxcomm.all_reduce(x)


def test_a_dry_run_works_and_a_new_kind_of_call_against_a_known_one_does_not(start):
    with start(2) as run:
        run(check_dry_run)
        run(check_new_against_known)


def check_loss(device, how):
    timeout, results = 2, [torch.ones(50_000, device=device) for _ in range(20)]
    mxcomm.all_reduce(torch.ones(50_000, device=device))
    began, made = time.monotonic(), 0
    # Aborting NCCL is not the subject here.
    with (
        mock.patch.object(BackendLink, "hang_up"),
        mock.patch.object(timeouts, "seconds", return_value=timeout),
        pytest.raises(RuntimeError, match="timeout: rank 1: it did"),
    ):
        for x in results:
            if made == 5 and dist.get_rank() == 1:
                os.kill(os.getpid(), how)
            mxcomm.all_reduce(x)
            made += 1
        results[-1].cpu()
        mxcomm.all_reduce(torch.ones(64, device=device))
    assert all(((x == 3) | x.isnan()).all() for x in results[:made])
    assert results[made - 1].isnan().all()
    assert time.monotonic() - began < 5 * timeout


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_is_named_and_its_results_are_nan(start, how):
    with start(3) as run:
        run(check_loss, "aaa", how, without=1)


def check_expiry(device, folder):
    """Rank 1 leaves out a call, after the group's timeout was shortened."""
    rank, x = dist.get_rank(), torch.ones(50_000, device=device)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(folder / f"errors{rank}", os.O_WRONLY | os.O_CREAT), 2)
    mxcomm.all_reduce(x)
    x.cpu()
    if rank == 0:
        with mock.patch.object(timeouts, "seconds", return_value=1):
            mxcomm.all_reduce(x)
        torch.save(x.cpu(), folder / "checkpoint")


def test_an_expired_wait_ends_the_process_before_it_can_save_nan(start, tmp_path):
    with start(2, error_handling=None) as run:
        began = time.monotonic()
        with pytest.raises(EOFError):
            run(check_expiry, "aa", tmp_path, without=1)
        assert time.monotonic() - began < 60  # The group's first timeout is 180 s.
        assert run.processes[0].exitcode == -signal.SIGABRT
    assert not (tmp_path / "checkpoint").exists()
    said = (tmp_path / "errors0").read_text()
    assert "failed on rank 0 of its group: timeout: rank 1: it did not" in said and "within 1s" in said


def check_graph(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    assert timeouts.seconds(dist.group.WORLD, torch.device(device)) == 180
    x, y, out = (torch.zeros(size * 32, 256, device=device) for _ in range(3))

    def step():
        work = mxcomm.all_to_all_single(out, x, async_op=True)
        mxcomm.all_reduce(y.copy_(x))  # on another stream than the first, which may still run
        work.wait()

    with (
        pytest.raises(RuntimeError, match="must make a call before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        mxcomm.all_reduce(y.zero_())
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    values, wrong = gaussian(1000 + len(x), 256).to(device), torch.zeros((), device=device)
    for replay in range(1000):
        x.copy_(values[replay : replay + len(x)])
        graph.replay()
        wrong += (out != round_trip(x, "mx4:8").chunk(size)[rank].repeat(size, 1)).sum()
        wrong += (y != round_trip(size * round_trip(x, "mx4:16"), "mx4:16")).sum()
        if replay % 100 == 0:
            check_all_reduce(5000, device=device)
    assert wrong == 0


def check_large_calls():
    """At the rounds' true size."""
    mxcomm.configure(route="peer", domain="one GPU")
    check_all_reduce(40_000_003, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(1 << 17, 2048, dtype=torch.bfloat16, device="cuda")
    mxcomm.pooled_all_to_all(x, [1 << 16] * 2, [2048] * 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mxcomm.pooled_all_to_all(x, [1 << 16] * 2, [2048] * 2)
        torch.cuda.synchronize()
    names = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    assert "peer_gate" in names and all(
        name.startswith(("mx4_", "peer_gate", "mxcomm::")) for name in names
    ), names


@needs_gpu
def test_a_graph_replays_and_an_exchange_copies_nothing():
    with contextlib.closing(Ranks(2, "nccl")) as job:
        job.run(mapped, check_graph, "aa", "cuda")
        job.run(check_large_calls)


def check_gloo_is_refused():
    mxcomm.configure(route="peer")
    with (
        route(False),
        mock.patch.object(tensors, "locate", return_value=(1, 0)),
        pytest.raises(RuntimeError, match="only in an NCCL or RCCL group"),
    ):
        mxcomm.all_reduce(torch.ones(64))


def test_gloo_cannot_take_gpu_tensors_on_this_route(ranks):
    ranks(2).run(check_gloo_is_refused)
