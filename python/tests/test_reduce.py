import contextlib
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import mxcomm
from mxcomm._core.group import member
from support import Ranks, assert_same, gaussian, needs_gpu, round_trip, route

CODECS = [
    *("none", "bf16", "fp16", "mx4:8", "mx4:16", "mx4:32:floor", "int8:64", "e4m3fn", "e5m2fnuz:4096"),
    *("rot3", "rot8"),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def everyones(*shape, seed=0, dtype=torch.float32):
    return [gaussian(*shape, seed=100 * seed + rank, dtype=dtype) for rank in range(dist.get_world_size())]


def rounded_sum(terms, codec, op=ReduceOp.SUM):
    """Rounds each term, then adds them in float32 in rank order."""
    total = round_trip(terms[0].float(), codec)
    for term in terms[1:]:
        total = total + round_trip(term.float(), codec)
    return total * (1 / len(terms)) if op == ReduceOp.AVG else total


def used(codec, tensor):
    """A reduction that encoding would not shrink is exact."""
    return codec if mxcomm.encode(tensor, codec).nbytes < tensor.nbytes else "none"


def check_sum(actual, expected, codec):
    if (
        codec == "none"
        and not member(None)
        .link(actual.device if dist.get_backend() == "gloo" else torch.device("cuda", 0))
        .threaded
    ):
        # It is left to the backend, which adds in its own order and type.
        torch.testing.assert_close(actual, expected, rtol=0, atol=16 * torch.finfo(actual.dtype).eps)
    else:
        assert_same(actual, expected)


def finish(work, async_op):
    assert (work is not None) == async_op
    if async_op:
        assert work.wait()


def check_all_reduce(
    values, codec="mx4:16", op=ReduceOp.SUM, dtype=torch.float32, device="cpu", async_op=False
):
    terms = everyones(values, seed=values, dtype=dtype)
    tensor = terms[dist.get_rank()].to(device, copy=True)
    finish(mxcomm.all_reduce(tensor, op, async_op=async_op, codec=codec), async_op)
    codec = used(codec, terms[0])
    check_sum(tensor.cpu(), round_trip(rounded_sum(terms, codec, op), codec).to(dtype), codec)


def check_halves(values, codec="mx4:16", op=ReduceOp.SUM, dtype=torch.float32, device="cpu", async_op=False):
    rank = dist.get_rank()
    terms = everyones(dist.get_world_size(), values, seed=values, dtype=dtype)
    whole, part = terms[rank].to(device, copy=True), torch.empty(values, dtype=dtype, device=device)
    finish(mxcomm.reduce_scatter_tensor(part, whole, op, async_op=async_op, codec=codec), async_op)
    assert_same(whole.cpu(), terms[rank])
    sums = rounded_sum(terms, used(codec, part), op).to(dtype)
    check_sum(part.cpu(), sums[rank], used(codec, part))
    part.copy_(sums[rank])
    finish(mxcomm.all_gather_into_tensor(whole, part, async_op=async_op, codec=codec), async_op)
    assert_same(whole.cpu(), round_trip(sums, used(codec, part)))


def check_random_cases(count, collectives=False, device="cpu"):
    rng = random.Random(dist.get_world_size())
    for values in (0, 1, 7, 16, 17):
        with route(collectives):
            check_all_reduce(values, device=device)
            check_halves(values, device=device)
    for _ in range(count):
        case = {
            "values": rng.choice([rng.randrange(200), rng.randrange(60_000)]),
            "codec": rng.choice(CODECS),
            "op": rng.choice([ReduceOp.SUM, ReduceOp.AVG]),
            "dtype": rng.choice(DTYPES),
            "async_op": rng.random() < 0.5,
        }
        with route(collectives, rng.choice([4096, 1 << 19])):
            check_all_reduce(**case, device=device)
            check_halves(**case, device=device)


@pytest.mark.parametrize("size", range(1, 9))
def test_every_rank_holds_the_bits_of_the_definition(ranks, size):
    job = ranks(size)
    job.run(check_random_cases, 24 if size <= 3 else 5)
    if size > 4:
        job.close()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_backend_collectives_give_the_same_bits(ranks, size):
    ranks(size).run(check_random_cases, 16, collectives=True)


def relative_error():
    terms = everyones(1 << 16)
    tensor = terms[dist.get_rank()].clone()
    mxcomm.all_reduce(tensor, codec="mx4:16")
    exact = torch.stack(terms).double().sum(0)
    return ((tensor - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("size", [2, 8])
def test_error_does_not_grow_with_the_ranks(ranks, size):
    job = ranks(size)
    errors = job.run(relative_error)
    print(f"{size} ranks: relative error {errors[0]:.4f}")
    assert 0.1 < errors[0] < 0.17
    assert len(set(errors)) == 1
    if size > 4:
        job.close()


def written_by_each_reduction(values):
    """Returns the bytes that this process hands to the kernel for ours and for gloo's ring, and our count."""

    def written(reduce):
        def so_far():
            dist.barrier()
            with open("/proc/self/io") as counters:
                return int(dict(line.split(": ") for line in counters)["wchar"])

        tensor, before = gaussian(values), so_far()
        reduce(tensor)
        return so_far() - before

    with route(False, chunk=768 << 10):
        return written(mxcomm.all_reduce), written(dist.all_reduce), mxcomm.stats()["all_reduce"]


@pytest.mark.parametrize("size", [2, 4])
def test_sends_seven_times_fewer_bytes_than_a_float32_ring(ranks, size):
    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs the kernel's I/O accounting")
    values = 1_000_003
    ours, gloo, stats = zip(*ranks(size).run(written_by_each_reduction, values), strict=True)
    ring = 2 * (size - 1) * values * 4
    print(f"{size} ranks: {ring / sum(ours):.3f} times fewer bytes than an ideal ring")
    assert sum(s.raw_bytes for s in stats) == ring <= sum(gloo)
    assert sum(s.encoded_bytes for s in stats) <= sum(ours) <= ring / 6.9


def check_row_codec():
    terms = everyones(2, 20_000)
    tensor = terms[dist.get_rank()].clone()
    with route(False):
        mxcomm.all_reduce(tensor, codec="int8:row")
    assert_same(tensor, round_trip(rounded_sum(terms, "int8:row"), "int8:row"))


def test_a_row_codec_has_one_scale_for_each_shard(ranks):
    ranks(2).run(check_row_codec)


def stochastic_results():
    results = []
    for chunk in (4096, 1 << 19):
        tensors = [gaussian(30_000), gaussian(30_000)]
        with route(False, chunk):
            for tensor in tensors:
                mxcomm.all_reduce(tensor, ReduceOp.AVG, codec="mx4:16:stochastic=5")
        results.append(torch.stack(tensors))
    return torch.stack(results)


def test_seeded_draws_vary_by_call_and_not_by_chunking(ranks):
    first, second = ranks(2).run(stochastic_results)
    assert_same(first, second)
    assert_same(first[0], first[1])
    assert not torch.equal(*first[0])


def check_unusual_tensors(device="cpu"):
    rank, terms = dist.get_rank(), everyones(6, 40)
    expected = round_trip(rounded_sum([term.flatten() for term in terms], "mx4:16"), "mx4:16").view(6, 40)
    transposed = terms[rank].to(device).t().contiguous().t()
    parameter = torch.nn.Parameter(terms[rank].to(device, copy=True))
    with torch.inference_mode():
        inferred = transposed.clone()
    for tensor in (transposed, parameter, inferred):
        future = mxcomm.all_reduce(tensor, async_op=True).get_future()
        assert_same(future.wait()[0].detach().cpu(), expected)

    scalar = torch.tensor(1.5, device=device)
    mxcomm.all_reduce(scalar)
    assert scalar.item() == 3

    whole = terms[rank].to(device, copy=True).view(2, 120)
    mxcomm.reduce_scatter_tensor(whole[rank], whole)
    mxcomm.all_gather_into_tensor(whole, whole[rank])
    sums = rounded_sum([term.view(2, 120) for term in terms], "mx4:16")
    assert_same(whole.cpu(), round_trip(sums, "mx4:16"))

    counts = torch.tensor([2**40 + rank, 7], device=device)
    mxcomm.all_reduce(counts, ReduceOp.MAX)
    gathered, part = counts.new_empty(4), counts.new_empty(2)
    mxcomm.all_gather_into_tensor(gathered, counts)
    mxcomm.reduce_scatter_tensor(part, gathered)
    assert part.tolist() == [2**41 + 2, 14]

    poisoned = torch.ones(64, device=device)
    poisoned[20] = torch.inf if rank else 1
    mxcomm.all_reduce(poisoned)
    assert_same(poisoned.cpu(), torch.tensor([2, torch.nan, 2, 2]).repeat_interleave(16))


def test_strided_aliased_integer_and_infinite_tensors(ranks):
    ranks(2).run(check_unusual_tensors)


def check_many_in_flight(device="cpu"):
    inputs = [everyones(1000 * n + 3, seed=n) for n in range(20)]
    tensors = [terms[dist.get_rank()].to(device, copy=True) for terms in inputs]
    works = []
    for tensor in tensors:
        works.append(mxcomm.all_reduce(tensor, async_op=True))
        ones = torch.ones(3, device=device)
        dist.all_reduce(ones)
        assert ones.tolist() == [dist.get_world_size()] * 3
    for work, tensor, terms in reversed(list(zip(works, tensors, inputs, strict=True))):
        work.wait()
        assert_same(tensor.cpu(), round_trip(rounded_sum(terms, "mx4:16"), "mx4:16"))


def test_calls_in_flight_mix_with_pytorchs_own(ranks):
    ranks(3).run(check_many_in_flight)


def check_subgroup():
    group, tensor = dist.new_group([0, 2]), torch.full([5], dist.get_rank() + 1.0)
    mxcomm.all_reduce(tensor, ReduceOp.AVG, group)
    return tensor.tolist()


def test_a_subgroup_leaves_other_ranks_alone(ranks):
    assert ranks(3).run(check_subgroup) == [[2.0] * 5] * 3


def check_settings(collectives, device="cpu"):
    def is_exact(values):
        terms = everyones(values)
        tensor = terms[dist.get_rank()].to(device, copy=True)
        mxcomm.all_reduce(tensor, ReduceOp.AVG)
        return torch.equal(tensor.cpu(), sum(terms) / 2)

    with route(collectives):
        mxcomm.configure(warmup=2, min_bytes=400)
        assert [is_exact(n) for n in (200, 200, 200, 198)] == [True, True, False, True]
        check_halves(50, codec="none", device=device)
        mxcomm.configure(enabled=False)
        assert is_exact(200)
    stats = mxcomm.stats()["all_reduce"]
    assert stats.calls == 5
    assert 0 < stats.raw_bytes - stats.encoded_bytes < 800


@pytest.mark.parametrize("collectives", [False, True])
def test_warm_up_minimum_size_and_switching_off(ranks, collectives):
    ranks(2).run(check_settings, collectives)


def check_refusals():
    rank, x = dist.get_rank(), torch.ones(8)
    for error, message, call in [
        (ValueError, "mx5", lambda: mxcomm.all_reduce(x, codec="mx5")),
        (TypeError, "key=", lambda: mxcomm.all_reduce(x, feedback=mxcomm.ErrorFeedback())),
        (ValueError, "meta", lambda: mxcomm.all_reduce(x.to("meta"))),
        (ValueError, "expanded", lambda: mxcomm.all_reduce(x[:1].expand(4))),
        (ValueError, "must have 6, not 8", lambda: mxcomm.reduce_scatter_tensor(x[:3], x)),
        (ValueError, "bfloat16", lambda: mxcomm.all_gather_into_tensor(x, x[:4].bfloat16())),
        (mxcomm.MismatchError, "8 values.*7 values", lambda: mxcomm.all_reduce(x[rank:])),
        (mxcomm.MismatchError, "mx4:8", lambda: mxcomm.all_reduce(x, codec=["mx4:8", "bf16"][rank])),
        (mxcomm.MismatchError, "factor", lambda: mxcomm.all_reduce(x, [ReduceOp.SUM, ReduceOp.AVG][rank])),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert x.tolist() == [1] * 8
    check_all_reduce(7)


def test_bad_calls_raise_write_nothing_and_leave_the_group_usable(ranks):
    ranks(2).run(check_refusals)


def reduce_or_leave():
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group()
        return
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer"):
        mxcomm.all_reduce(torch.ones(100), async_op=True).wait()


def test_a_peer_that_leaves_is_an_error():
    with contextlib.closing(Ranks(2)) as job:
        job.run(reduce_or_leave)


def check_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        check_random_cases(6, collectives=True, device="cuda")
        check_all_reduce(40_000_003, device="cuda", async_op=True)


@needs_gpu
def test_two_nccl_ranks_give_the_cpus_bits(ranks):
    job = ranks(2, "nccl")
    job.run(check_random_cases, 30, collectives=True, device="cuda")
    job.run(check_unusual_tensors, "cuda")
    job.run(check_many_in_flight, "cuda")
    job.run(check_settings, True, "cuda")
    job.run(check_on_a_side_stream)


@needs_gpu
def test_gloo_reduces_gpu_tensors_as_nccl_does(ranks):
    ranks(2).run(check_random_cases, 6, collectives=True, device="cuda")


def check_small_reductions():
    rank = dist.get_rank()
    mxcomm.all_reduce(scalar := torch.tensor(1234.0 + rank))
    mxcomm.reduce_scatter_tensor(part := torch.empty(1), torch.full((2,), 1234.0 + rank))
    mxcomm.all_gather_into_tensor(losses := torch.empty(2), torch.tensor([1234.0 + rank]))
    mxcomm.all_reduce(short := torch.full((100,), 1234.0 + rank), codec="e4m3fn:4096")
    assert scalar == part == 2469 and losses.tolist() == [1234, 1235] and (short == 2469).all()


def test_what_encoding_would_not_shrink_is_exact(ranks):
    ranks(2).run(check_small_reductions)


def check_gather_in_place(collectives, domain):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mxcomm.configure(domain=str(rank // domain))
    shards, whole = gaussian(ranks, 20_001), torch.zeros(ranks, 20_001)
    with route(collectives):
        mxcomm.all_gather_into_tensor(whole.view(-1), whole[rank].copy_(shards[rank]), codec="rot4")
    assert_same(whole, round_trip(shards, "rot4"))


@pytest.mark.parametrize(("collectives", "domain"), [(False, 4), (False, 2), (True, 1), (True, 2)])
def test_a_shard_is_gathered_from_its_own_place_in_many_rounds(ranks, collectives, domain):
    ranks(4).run(check_gather_in_place, collectives, domain)
