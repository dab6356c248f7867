"""Reductions in two levels. A string of hosts has a letter for each rank: its domain."""

import contextlib
import itertools
import json
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mxcomm
import test_ddp
import test_feedback
import test_fsdp
import test_hangs
from mxcomm._policy import hardware
from support import Ranks, assert_same, gaussian, need_module, needs_gpu, round_trip, route


def state(hosts):
    mxcomm.configure(domain=hosts[dist.get_rank()])


def within(hosts, function, *args, **kwargs):
    state(hosts)
    return function(*args, **kwargs)


def summed(hosts, terms, codec, factor=1.0):
    """Rounds each domain's exact sum, and adds those in float32."""
    members = [
        [t.float() for t, at in zip(terms, hosts, strict=True) if at == host] for host in dict.fromkeys(hosts)
    ]
    return sum(round_trip(sum(each) * factor, codec) for each in members)


def check_reductions(hosts, values, codec, dtype, device="cpu", group=None):
    rank, size = dist.get_rank(group), len(hosts)
    terms = gaussian(size, size, values, dtype=dtype)
    own = terms[rank].to(device)
    mxcomm.all_reduce(mean := own.flatten()[3:].clone(), dist.ReduceOp.AVG, group, codec=codec)
    assert_same(
        mean.cpu(), round_trip(summed(hosts, terms.flatten(1)[:, 3:], codec, 1 / size), codec).to(dtype)
    )
    mxcomm.reduce_scatter_tensor(shard := own[0].clone(), own, group=group, async_op=True, codec=codec).wait()
    shards = summed(hosts, terms, codec).to(dtype)
    assert_same(shard.cpu(), shards[rank])
    mxcomm.all_gather_into_tensor(own, shard, group, codec=codec)
    assert_same(own.cpu(), round_trip(shards, codec))


def check_many(hosts, collectives, device="cpu"):
    state(hosts)
    with route(collectives, chunk=2048):
        for values in 9, 100, 5003:
            check_reductions(hosts, values, "mx4:16", torch.float32, device)
        check_reductions(hosts, 3000, "mx4:8", torch.bfloat16, device)
        check_reductions(hosts, 3000, "int8:512", torch.float16, device)
        check_reductions(hosts, 3000, "rot4", torch.bfloat16, device)
        check_reductions(hosts, 3000, "bf16", torch.float32, device)
    check_reductions(hosts, 1 << 20, "mx4:16", torch.bfloat16, device)

    for values in 0, 1, 7:
        terms = gaussian(len(hosts), values)
        mxcomm.all_reduce(total := terms[dist.get_rank()].to(device, copy=True))
        assert_same(
            total.cpu(), round_trip(summed(hosts, terms, "mx4:16"), "mx4:16") if values > 2 else sum(terms)
        )

    terms = gaussian(len(hosts), 100_000)
    terms[1, 50_000] = torch.nan
    mxcomm.all_reduce(total := terms[dist.get_rank()].to(device, copy=True))
    assert total.isnan().nonzero().flatten().tolist() == list(range(50_000, 50_016))
    exact = terms.sum(0)[:50_000]
    assert (total.cpu()[:50_000] - exact).norm() < 1.5 * (round_trip(exact, "mx4:16") - exact).norm()


def test_unequal_and_interleaved_domains():
    with contextlib.closing(Ranks(6)) as job:
        for hosts, collectives in itertools.product(["aaabcc", "abcaca"], [False, True]):
            job.run(check_many, hosts, collectives)


def check_subgroup():
    group = dist.new_group([0, 1, 3])
    with mock.patch.dict(os.environ, MXCOMM_DOMAIN=" abba"[1 + dist.get_rank()] + " " * dist.get_rank()):
        if dist.get_rank() != 2:
            check_reductions("aba", 1000, "mx4:16", torch.float32, group=group)


def test_a_subgroup_has_the_domains_of_the_environment(ranks):
    ranks(4).run(check_subgroup)


def bytes_between(hosts):
    state(hosts)
    x = gaussian(1 << 16, dtype=torch.bfloat16)
    mxcomm.all_reduce(x.clone())
    mxcomm.reduce_scatter_tensor(shard := x[: 1 << 14].clone(), x)
    mxcomm.all_gather_into_tensor(x, shard)
    mxcomm.all_to_all_single(torch.empty_like(x), x, codec="mx4:16")
    assert ("between domains" in str(mxcomm.stats())) == (hosts == "aabb")
    return [(s.between_bytes, s.stock_between_bytes) for s in mxcomm.stats().values()]


def test_statistics_tell_the_bytes_between_domains(ranks):
    shard, raw = (1 << 14) * 9 // 16, 2 << 14
    expected = [(2 * shard, 3 * raw), (shard, 3 * raw // 2), (shard, 3 * raw // 2), (2 * shard, 2 * raw)]
    assert ranks(4).run(bytes_between, "aabb") == [expected] * 4
    assert ranks(4).run(bytes_between, "aaaa") == [[(0, 0)] * 4] * 4


def check_flat():
    terms = gaussian(4, 1000)
    for hosts in "aabb", "aaaa", "abcd":  # Rank 0's label never changes.
        state(hosts)
        mxcomm.all_reduce(total := terms[dist.get_rank()].clone())
        assert_same(
            total, round_trip(summed("aabb" if hosts == "aabb" else "abcd", terms, "mx4:16"), "mx4:16")
        )
    mxcomm.configure(domain="a" if dist.get_rank() else "")
    with pytest.raises(RuntimeError, match="rank 1 states its domain and rank 0 does not"):
        mxcomm.all_reduce(total)
    with pytest.raises(TypeError, match="domain must be a label"):
        mxcomm.configure(domain=3)


def test_one_label_on_all_ranks_is_the_flat_form(ranks):
    ranks(4).run(check_flat)


def check_first_calls_in_any_order():
    groups, totals = [dist.new_group(), dist.new_group()], [torch.ones(64), torch.ones(64)]
    order = [0, 1] if dist.get_rank() else [1, 0]
    for work in [mxcomm.all_reduce(totals[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert all((total == 2).all() for total in totals)


def test_finding_the_domains_does_not_hold_an_asynchronous_call(ranks):
    ranks(2).run(check_first_calls_in_any_order)


def check_buckets_while_the_domains_are_found():
    """Rank 0 starts all its buckets before it knows the domains, and rank 1 only the first."""
    model = torch.nn.parallel.DistributedDataParallel(
        test_ddp.network(widths=[16] * 8), bucket_cap_mb=0.0001, find_unused_parameters=True
    )
    mxcomm.ddp.register(model)
    if dist.get_rank():
        for parameter in model.parameters():
            parameter.register_hook(lambda _: time.sleep(0.03))
    test_ddp.loss(model, 0).backward()
    return test_ddp.gradients(model)


def test_ranks_may_learn_the_domains_at_different_calls(ranks):
    assert_same(*ranks(2).run(check_buckets_while_the_domains_are_found))


def check_float16():
    def reduced(value, op):
        mxcomm.all_reduce(x := torch.full([256], value, dtype=torch.float16), op)
        return x

    state("aabb")
    assert (reduced(65_504, dist.ReduceOp.AVG) == 65_504).all()
    for codec in "mx4:16", "int8:32", "e4m3fn", "rot4":
        whole = torch.full([1024], 65_504, dtype=torch.float16)
        mxcomm.reduce_scatter_tensor(shard := whole[:256].clone(), whole, dist.ReduceOp.AVG, codec=codec)
        mxcomm.all_reduce(whole, dist.ReduceOp.AVG, codec=codec)
        assert shard.isfinite().all() and whole.isfinite().all()
    assert not reduced(17_000, dist.ReduceOp.SUM).isfinite().any()
    assert not reduced(35_000 * (dist.get_rank() < 2), dist.ReduceOp.SUM).isfinite().any()


def test_float16_overflows_only_where_a_sum_does(ranks):
    ranks(4).run(check_float16)


def check_version_1_residuals(device="cpu"):
    """A flat call leaves a residual at every value of every rank."""
    terms, flat, nested = gaussian(4, 4000), mxcomm.ErrorFeedback(), mxcomm.ErrorFeedback()
    state("aaaa")
    mxcomm.all_reduce(total := terms[dist.get_rank()].to(device, copy=True), feedback=flat, key="w")
    nested.load_state_dict(flat.state_dict())
    state("aabb")
    errors = []
    for _ in range(3):
        errors.append((total.cpu() - terms.sum(0)).norm())
        mxcomm.all_reduce(paid := torch.zeros_like(total), feedback=nested, key="w")
        total += paid
    assert errors[1] < 0.2 * errors[0] and errors[2] < 0.2 * errors[1]


def test_what_a_flat_call_left_out_is_paid_in_the_next_step(ranks):
    ranks(4).run(check_version_1_residuals)


@pytest.mark.parametrize("hosts", ["aabb", "abaa"])
def test_ddp_with_feedback_resumes_bit_for_bit(ranks, hosts):
    ranks(4).run(within, hosts, test_feedback.check_resume)


def check_fsdp(device="cpu"):
    test_fsdp.check_feedback(device)
    assert 0 < mxcomm.stats()["fsdp"].between_bytes < mxcomm.stats()["fsdp"].encoded_bytes


def test_fsdp_with_feedback(ranks):
    ranks(4).run(within, "aabb", check_fsdp)


def check_row_wise():
    import test_torchrec_rowwise

    with mock.patch.object(
        test_torchrec_rowwise, "rounded_sum", lambda terms, codec: summed("aba", terms, codec)
    ):
        test_torchrec_rowwise.check_shapes(False)


def test_torchrecs_row_wise_exchange(ranks):
    need_module("torchrec")
    ranks(3).run(within, "aba", check_row_wise)


@pytest.mark.parametrize(("how", "midway"), [("stopped", 1), ("killed", 4)])
def test_the_rank_at_fault_is_named_in_both_domains(how, midway):
    with contextlib.closing(Ranks(4, apart=[2, 3])) as job:
        job.run(within, "aabb", test_hangs.check_culprit, 1, how, midway)


def check_clique():
    """Ranks that NCCL takes for four hosts, on GPUs that report two cliques."""

    def described(device):
        job = json.loads(describe(device))
        nvlink = {"cluster": "one", "clique": dist.get_rank() // 2}
        job["devices"][job["ranks"][0]["device"]]["nvlink"] = nvlink
        return json.dumps(job)

    describe = hardware.describe_once
    with mock.patch.object(hardware, "describe_once", described):
        check_reductions("aabb", 1000, "mx4:16", torch.float32, "cuda")


@needs_gpu
def test_four_nccl_ranks():
    with contextlib.closing(Ranks(4, "nccl")) as job:
        for hosts in "aabb", "abaa":
            job.run(check_many, hosts, False, "cuda")
        job.run(check_version_1_residuals, "cuda")
        job.run(within, "aabb", test_feedback.check_resume, "cuda")
        job.run(check_clique)
