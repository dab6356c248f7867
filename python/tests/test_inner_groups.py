"""The communicators of a domain and of a rail. Without a GPU, gloo's stand in for NCCL's."""

import contextlib
import datetime
import gc
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mxcomm
import test_feedback
import test_fsdp
from mxcomm._compat import groups, nccl
from mxcomm._core.group import member
from support import Ranks, assert_same, gaussian, needs_gpu, round_trip, route
from test_levels import check_reductions, state, summed

DELAY = 400_000_000  # cycles, or a fifth of a second


def link_of(group, device):
    return member(group).link(torch.empty(0, device=device).device)


def as_on_nccl(device):
    return route(collectives=True, chunk=1 << 20) if device == "cpu" else contextlib.nullcontext()


class Spy:
    def __init__(self, backend, name, calls):
        self.backend, self.name, self.calls = backend, name, calls

    def __getattr__(self, method):
        def call(*args):
            self.calls.append(f"{self.name} {method.strip('_').removesuffix('_base')}")
            return getattr(self.backend, method)(*args)

        return call


def calls_by_communicator(hosts):
    state(hosts)
    mxcomm.configure(check="first")
    calls, for_calls = [], groups.backend_for_calls
    with as_on_nccl("cpu"):
        link, connect = link_of(None, "cpu"), nccl.connect
        link.backend = Spy(for_calls(dist.group.WORLD, link.device), "parent", calls)
        with mock.patch.object(
            nccl, "connect", lambda *args: Spy(connect(*args), args[-1].split()[1], calls)
        ):
            check_reductions(hosts, 4096, "mx4:16", torch.bfloat16)
        first, calls[:] = set(calls), []
        check_reductions(hosts, 4096, "mx4:16", torch.bfloat16)
    return first, calls


@pytest.mark.parametrize("hosts", ["aabb", "abba"])
def test_a_repeated_reduction_uses_only_its_domain_and_its_rail(ranks, hosts):
    scatter, gather = ["domain alltoall", "rail alltoall"], ["rail allgather", "domain allgather"]
    for first, later in ranks(4).run(calls_by_communicator, hosts):
        assert later == scatter + gather + scatter + gather
        # Finding the domains takes no all-to-all either, which would connect every rank to every other.
        assert first - set(later) == {"parent allreduce", "parent allgather"}


def test_unequal_domains_stay_on_the_groups_own_communicator(ranks):
    for _, later in ranks(4).run(calls_by_communicator, "aaab"):
        assert set(later) == {"parent alltoall"}


def check_subgroup(device):
    """Its ranks are not the job's first, and its domains are interleaved."""
    ranks = list(range(dist.get_world_size()))[-4:]
    group = dist.new_group(ranks)
    mxcomm.configure(domain="ab"[dist.get_rank() % 2])
    if dist.get_rank() in ranks:
        with as_on_nccl(device):
            check_reductions("abab", 5000, "mx4:16", torch.bfloat16, device, group)
            assert link_of(group, device).inner is not None
        dist.destroy_process_group(group)


def check_timeout(device):
    state("aabb")
    group, minute = dist.new_group(timeout=datetime.timedelta(seconds=77)), datetime.timedelta(minutes=1)
    with as_on_nccl(device):
        for change in False, True:
            if change:
                groups.backend_of(group, torch.device(device)).set_timeout(minute)
            mxcomm.all_reduce(torch.ones(4096, device=device), group=group)
            inner = link_of(group, device).inner.backends.values()
            assert [each.options._timeout.total_seconds() for each in inner] == [60 if change else 77] * 2
    dist.destroy_process_group(group)


def resources(device):
    gc.collect()
    dist.barrier()
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    dist.barrier()
    return *counts, free


def check_ends(device, times):
    state("aabb")
    before = None
    with as_on_nccl(device):
        for turn in range(times + 2):
            group = dist.new_group()
            mxcomm.all_reduce(x := torch.ones(4096, device=device), group=group)
            assert (x == 4).all()
            inner = link_of(group, device).inner
            assert len(inner.backends) == 2
            dist.barrier()
            if device == "cuda" and turn % 10 == 1:
                dist.distributed_c10d._abort_process_group(group)
            else:
                dist.destroy_process_group(group)
            assert not inner.backends
            if turn == 1:
                before = resources(device)
        return before, resources(device)


def test_inner_groups_serve_a_subgroup_and_follow_its_timeout_and_its_end(ranks):
    ranks(4).run(check_subgroup, "cpu")
    ranks(4).run(check_timeout, "cpu")
    ranks(4).run(check_ends, "cpu", 1)


def expected_sum(terms):
    return round_trip(summed("aabb", terms, "mx4:16"), "mx4:16")


def check_graph():
    state("aabb")
    group, x = dist.new_group(), torch.zeros(1 << 16, device="cuda")
    mxcomm.all_reduce(x, group=group)
    torch.cuda.synchronize()
    shard, whole = x.new_zeros(1 << 14), torch.zeros_like(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mxcomm.reduce_scatter_tensor(shard, x, group=group)
        mxcomm.all_gather_into_tensor(whole, shard, group, async_op=True).wait()
        mxcomm.all_reduce(x, group=group)
    for seed in range(2):
        terms = gaussian(4, len(x), seed=seed)
        x.copy_(terms[dist.get_rank()])
        graph.replay()
        assert_same([x.cpu(), whole.cpu()], [expected_sum(terms)] * 2)
    assert link_of(group, "cuda").inner is not None
    del graph
    dist.destroy_process_group(group)


def check_order():
    """Our call is held up on one stream. Another stream waits only for a small, later call of the group."""
    state("aabb")
    mxcomm.configure(check="first")
    terms, small = gaussian(4, 1 << 16), torch.ones(64, device="cuda")
    later_calls = [
        lambda: dist.all_reduce(small),
        lambda: dist.all_reduce(small, async_op=True).wait(),
        lambda: mxcomm.all_reduce(small),
    ]
    for later in later_calls * 2:  # The first turn also connects the ranks, which makes the host wait.
        x, other = terms[dist.get_rank()].cuda(), torch.cuda.Stream()
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY)
        mxcomm.all_reduce(x, async_op=True)
        with torch.cuda.stream(other):
            later()
            seen = x.cpu()
        assert_same(seen, expected_sum(terms))


def check_beside_stock_calls():
    """With one hardware queue, kernels start in the order of their launches, on whatever streams."""
    state("aabb")
    terms, pairs = gaussian(4, 1 << 20), [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    pair = pairs[dist.get_rank() in (1, 2)]
    with route(False, chunk=1 << 15):
        for _ in range(3):
            ours, stock = [terms[dist.get_rank()].cuda() for _ in range(2)], torch.ones(2, 1 << 18).cuda()
            works = [mxcomm.all_reduce(ours[0], async_op=True), dist.all_reduce(stock[0], async_op=True)]
            works.append(dist.all_reduce(stock[1], group=pair, async_op=True))
            mxcomm.all_reduce(ours[1])
            for work in works:
                work.wait()
            assert_same([x.cpu() for x in ours], [expected_sum(terms)] * 2)
            assert stock.mean(1).tolist() == [4, 2]


def check_hsdp(device):
    """Each replica's shards lie on two hosts of two ranks."""
    state("aabbccdd")
    mesh = init_device_mesh(device, (2, 4), mesh_dim_names=("replicate", "shard"))
    with as_on_nccl(device):
        stock, model = (test_fsdp.sharded(device, mesh) for _ in range(2))
        mxcomm.fsdp.register(model, hsdp=True)
        errors = test_fsdp.errors(test_fsdp.gradients(model), test_fsdp.gradients(stock))
        assert all(0.03 < error < 0.3 for error in errors)
        assert link_of(mesh["shard"], device).inner is not None


def check_four_ranks_a_domain(device):
    for hosts in "aaaabbbb", "abbabaab":
        state(hosts)
        with as_on_nccl(device):
            check_reductions(hosts, 3000, "mx4:16", torch.bfloat16, device)
    with as_on_nccl(device):
        test_feedback.check_resume(device)


def test_eight_ranks(ranks):
    ranks.close()
    with contextlib.closing(Ranks(8)) as job:
        job.run(check_four_ranks_a_domain, "cpu")
        job.run(check_hsdp, "cpu")


@needs_gpu
def test_four_nccl_ranks():
    with contextlib.closing(Ranks(4, "nccl")) as job:
        for check in check_graph, check_order:
            job.run(check)
        job.run(check_timeout, "cuda")
    with contextlib.closing(Ranks(4, "nccl", env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})) as job:
        job.run(check_beside_stock_calls)


LATER_BACKENDS = {"nccl2": "ProcessGroupNCCL2", "nccl-lazy": "ProcessGroupNCCLLazy"}


def backend_class(name):
    if (found := getattr(torch._C._distributed_c10d, LATER_BACKENDS[name], None)) is None:
        pytest.skip(f"this release of PyTorch has no {name}")
    return found


@needs_gpu
@pytest.mark.parametrize("name", LATER_BACKENDS)
def test_the_later_nccl_backends(name):
    backend_class(name)
    with contextlib.closing(Ranks(4, name)) as job:
        for check in check_subgroup, check_timeout:
            job.run(check, "cuda")
        job.run(check_order)


@pytest.mark.parametrize("name", LATER_BACKENDS)
def test_the_later_nccl_backends_have_what_we_call(name):
    """Their constructors abort without a GPU, so our arguments are held to the declared ones."""
    real, given = backend_class(name), []
    used = "allreduce alltoall_base _allgather_base _start_coalescing eager_connect_single_device set_timeout"
    assert [method for method in used.split() if not hasattr(real, method)] == []
    members = {"options": dist.ProcessGroupNCCL.Options()}
    members |= {"__init__": lambda _, *args: given.extend(args), "eager_connect_single_device": mock.Mock()}
    parent, device, store = dist.ProcessGroup(2, 4), torch.device("cuda", 0), dist.HashStore()
    with mock.patch.object(groups, "backend_of", return_value=type(real.__name__, (), members)()):
        assert nccl.is_nccl(parent, device)
        nccl.connect(parent, device, store, [0, 2], "rail")
    declared = re.findall(r", (\w+): ", real.__init__.__doc__.partition("\n2. ")[0])
    arguments = dict(zip(declared, given, strict=True))
    assert arguments.pop("options").global_ranks_in_group == [0, 2]
    assert arguments == {"store": store, "rank": 1, "size": 2, "device_id": device}


@needs_gpu
def test_eight_nccl_ranks(ranks):
    ranks.close()
    with contextlib.closing(Ranks(8, "nccl")) as job:
        for check in check_subgroup, check_hsdp, check_four_ranks_a_domain:
            job.run(check, "cuda")


@needs_gpu
def test_fifty_groups_leave_nothing_behind():
    with contextlib.closing(Ranks(4, "nccl")) as job:
        for before, after in job.run(check_ends, "cuda", 50):
            print("threads, descriptors and the GPU's free bytes:", before, "then", after)
            # Go may start another thread at any time. A leak would be of fifty or more.
            assert after[0] <= before[0] + 3 and after[1] <= before[1] + 2
            assert after[2] > before[2] - (16 << 20)


def files_of_a_repeated_call():
    state("aabb")
    mxcomm.configure(check="first")
    x, files, package = gaussian(4096), [], Path(mxcomm.__file__).parent

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(package) and path not in files:
            files.append(path)

    with as_on_nccl("cpu"):
        link = link_of(None, "cpu")
        for profile in None, note:
            # As on a GPU, where the kernels take no threads.
            with mock.patch("mxcomm._native.tensors.follow_threads"):
                sys.setprofile(profile)
                mxcomm.all_reduce(x)
                sys.setprofile(None)
        assert link.inner is not None
    return [str(path.relative_to(package)) for path in files]


def test_a_repeated_call_passes_through_five_files(ranks):
    way = ["_ops/reduce.py", "_core/group.py", "_core/call.py", "_observe/ledger.py", "_links/backend.py"]
    assert ranks(4).run(files_of_a_repeated_call) == [way] * 4
