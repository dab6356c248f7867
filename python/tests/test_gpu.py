"""Holds the GPU paths to the CPU's results. The two NCCL ranks share one GPU."""

import pytest
import torch
import torch.distributed as dist

import mxcomm
from support import Ranks, assert_same, gaussian, needs_gpu, round_trip
from test_all_to_all import CODECS, check_pooled, check_splits

pytestmark = needs_gpu

# Holds a stream up for some milliseconds, so that work on the wrong stream would run too early.
DELAY = 20_000_000


@pytest.mark.parametrize("codec", [*CODECS, "mx4:16:stochastic=3"])
def test_bytes_and_values_equal_the_cpus(codec):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for shape in ([33, 100], [0, 64], [65_536]):
            x = gaussian(*shape, dtype=dtype)
            data = mxcomm.encode(x.cuda(), codec)
            assert_same(data.cpu(), mxcomm.encode(x, codec))
            assert_same(mxcomm.decode(data, codec, shape, dtype).cpu(), round_trip(x, codec))


def test_calls_use_the_current_stream():
    x = gaussian(64, 256)
    source, late = x.cuda(), torch.zeros(64, 256, device="cuda")
    round_trip(late, "mx4:8").cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        late.copy_(source)
        assert_same(round_trip(late, "mx4:8").cpu(), round_trip(x, "mx4:8"))


@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_graph(compiled):
    function = torch.compile(round_trip, fullgraph=True, backend="aot_eager") if compiled else round_trip
    x = torch.zeros(64, 100, device="cuda")
    function(x, "mx4:8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x, "mx4:8")
    for seed in range(2):
        x.copy_(gaussian(64, 100, seed=seed))
        graph.replay()
        assert_same(y.cpu(), round_trip(x.cpu(), "mx4:8"))


def check_exchanges(side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for async_op in (False, True):
            options = {"device": "cuda", "async_op": async_op}
            for batch, dims in [
                ([3, 4], [12, 20]),
                ([0, 4], [8, 24]),
                ([0, 0], [64, 64]),
                ([900, 600], [512, 100]),
            ]:
                check_pooled(batch, dims, gradient="columns", average_gradients=True, **options)
            check_pooled([3, 4], [12, 20], torch.bfloat16, codec="e5m2:row", backward_codec="int8", **options)
            check_splits([[0, 4], [0, 0]], [64], **options)
            check_splits([[3, 5], [1, 2]], [12], dtype=torch.float16, **options)
    forward = mxcomm.stats()["pooled_all_to_all.forward"]
    assert forward.kernel.startswith(("cuda", "hip"))
    assert 0.05 < forward.rel_error < 0.2


@pytest.mark.parametrize("side_stream", [False, True])
def test_nccl_ranks_give_the_cpus_results(ranks, side_stream):
    ranks(2, "nccl").run(check_exchanges, side_stream)


def test_gloo_carries_gpu_tensors(ranks):
    ranks(2).run(check_pooled, [3, 4], [12, 20], device="cuda", async_op=True)


def expected_of(x):
    return round_trip(x.cpu(), "mx4:8").chunk(2)[dist.get_rank()].repeat(2, 1)


def check_async_only_enqueues():
    source = gaussian(64, 256).cuda()
    x, out = torch.zeros_like(source), torch.empty_like(source)
    mxcomm.all_to_all_single(out, x, async_op=True).wait()
    for by_future in (False, True):
        x.zero_()
        out.zero_()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(50 * DELAY)
            x.copy_(source)
            work = mxcomm.all_to_all_single(out, x, async_op=True)
            (work.get_future() if by_future else work).wait()
            assert not work.is_completed()
            assert_same(out.cpu(), expected_of(source))

    numbers = torch.arange(4, device="cuda") + 2**40
    mxcomm.all_to_all_single(received := torch.empty_like(numbers), numbers)
    assert_same(received, numbers.chunk(2)[dist.get_rank()].repeat(2))


def test_an_exchange_does_not_block_the_host(ranks):
    ranks(2, "nccl").run(check_async_only_enqueues)


def check_captured_exchange():
    x, out = torch.zeros(64, 256, device="cuda"), torch.empty(64, 256, device="cuda")
    mxcomm.all_to_all_single(out, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mxcomm.all_to_all_single(out, x, async_op=True).wait()
    for seed in range(2):
        x.copy_(gaussian(64, 256, seed=seed))
        graph.replay()
        assert_same(out.cpu(), expected_of(x))


def test_an_exchange_in_a_cuda_graph(ranks):
    ranks(2, "nccl").run(check_captured_exchange)


def check_mismatches():
    rank = dist.get_rank()
    x = torch.ones(4, 16, device="cuda")
    with pytest.raises(ValueError, match="no backend for tensors on cpu"):
        mxcomm.all_to_all(x.cpu())
    with pytest.raises(ValueError, match=r"the output is .* on cpu"):
        mxcomm.all_to_all_single(x.cpu(), x)
    with pytest.raises(mxcomm.MismatchError, match="codec is mx4:8 on rank 0 and mx4:16 on rank 1"):
        mxcomm.all_to_all(x, codec=["mx4:8", "mx4:16"][rank])
    assert_same(mxcomm.all_to_all(x).detach(), x)
    # These take the same bytes, so NCCL alone would notice nothing.
    with pytest.raises(RuntimeError, match="device-side assert"):
        mxcomm.all_to_all(x.view(4 << rank, -1)).cpu()


def test_ranks_that_disagree_get_an_error():
    job = Ranks(2, "nccl")  # Its own, because the last error ends the CUDA context.
    try:
        job.run(check_mismatches)
    finally:
        job.close()


def check_one_rank_receives_everything():
    rank, rows = dist.get_rank(), [100, 30_000, 9_000]  # Ranks 1 and 2 need different numbers of rounds.
    x = gaussian(rows[rank], 2048, seed=rank).cuda()
    receives, sends = rows if rank == 0 else [0, 0, 0], [rows[rank], 0, 0]
    for check in "always", "first", "first":
        mxcomm.configure(check=check)
        out = x.new_zeros(sum(receives), 2048)
        mxcomm.all_to_all_single(out, x, receives, sends)
        dist.all_reduce(one := torch.ones(1, device="cuda"))
        assert one.item() == 3
    if rank == 0:
        expected = torch.cat([gaussian(count, 2048, seed=peer) for peer, count in enumerate(rows)]).cuda()
        assert torch.equal(out, round_trip(expected, "mx4:8"))


def test_a_large_exchange_in_which_one_rank_receives_everything(ranks):
    ranks(3, "nccl").run(check_one_rank_receives_everything)


def encodes_beside_transfers():
    x = torch.randn(1 << 17, 2048, dtype=torch.bfloat16, device="cuda")
    mxcomm.all_to_all_single(out := torch.empty_like(x), x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mxcomm.all_to_all_single(out, x)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before <= (4 * 48 + 1) << 20

    def spans(word):
        return [event.time_range for event in profile.events() if word in event.name and event.device_time]

    encodes, transfers = spans("mx4_encode"), spans("SendRecv")
    beside = [e for e in encodes if any(t.start < e.end and e.start < t.end for t in transfers)]
    return len(beside), len(encodes), len(transfers)


def test_an_encode_runs_beside_a_transfer_in_bounded_memory(ranks):
    for beside, encodes, transfers in ranks(2, "nccl").run(encodes_beside_transfers):
        print(f"{beside} of {encodes} encodes ran beside one of {transfers} transfers")
        assert beside > 0 and encodes == transfers > 2
