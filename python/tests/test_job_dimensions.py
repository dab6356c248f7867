"""What a codec for a mesh dimension rounds, and what it must not."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.utils.checkpoint import checkpoint

import jobs
import mxcomm
from support import assert_same, gaussian, needs_gpu, on_new_ranks, relative_error, round_trip

CODEC = "int8:128"


class Pass(nn.Module):
    def forward(self, function, *args):
        return function(*args)


def start(device="cpu", **options):
    mxcomm.install({"tp": CODEC}, **options)
    return init_device_mesh(device, (2,), mesh_dim_names=("tp",))


def in_every_mode(model, x):
    """Returns the results of eager, recomputed and compiled code."""
    compiled = torch.compile(model, backend="aot_eager")
    return [model(x), checkpoint(model, x, use_reentrant=False), compiled(x)]


class WholeTensors(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh

    def forward(self, x):
        loss = DTensor.from_local(x[:, 0].repeat(200), self.mesh, [Partial()]).full_tensor()
        return loss, DTensor.from_local(x, self.mesh, [Shard(0)]).full_tensor()


def check_modes():
    mesh, x = start(), gaussian(128, 192)
    torch.manual_seed(0)
    head = nn.Linear(192, 700, bias=False)
    block = nn.Sequential(nn.Linear(192, 256), nn.Linear(256, 192))
    logits, hidden = torch.cat([x @ half.T for half in head.weight.chunk(2)], 1), block(x)
    parallel.parallelize_module(head, mesh, parallel.ColwiseParallel(output_layouts=Replicate()))
    parallel.parallelize_module(
        block, mesh, {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    )
    for result in in_every_mode(head, x):
        assert_same(result + 0, logits)
    eager, *others = (result + 0 for result in in_every_mode(block, x))
    assert_same(others, [eager] * 2)
    assert 0.001 < relative_error(eager, hidden) < 0.02
    y = gaussian(128, 200)
    for result in in_every_mode(WholeTensors(mesh), y):
        assert_same(result, (2 * y[:, 0].repeat(200), y.repeat(2, 1)))


def test_eager_recomputed_and_compiled_code_decide_alike():
    on_new_ranks(2, check_modes)


def check_different_votes(device="cpu"):
    """At the third call, which is no longer new to either, rank 1 is outside a pass."""
    group, values = start(device).get_group(), gaussian(2, 128, 256)

    def gather(async_op):
        whole = torch.empty(256, 256, device=device)
        if work := dist.all_gather_into_tensor(whole, values[dist.get_rank()].to(device), group, async_op):
            work.wait()
        return whole.view_as(values).cpu()

    for async_op in False, True:
        for call in range(4):
            result = gather(async_op) if (call, dist.get_rank()) == (2, 1) else Pass()(gather, async_op)
            assert_same(result, values if call == 2 else round_trip(values, CODEC))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_call_that_ranks_class_differently_is_exact(device):
    on_new_ranks(2, check_different_votes, device, backend="gloo" if device == "cpu" else "nccl")


def check_packed_codes():
    """Between steps a script moves 16-bit codes, of which some look like NaN, in shares of odd lengths."""
    group, rank = start().get_group(), dist.get_rank()
    bits = torch.arange(2 * 257 * 255).short().view(2, 257, 255)
    own = bits[rank].view(torch.bfloat16)
    dist.all_gather_into_tensor(whole := own.new_empty(2 * 257, 255), own, group)
    assert_same(whole.view(torch.int16), bits.flatten(0, 1))
    Pass()(dist.all_gather_into_tensor, whole.zero_(), nn.Parameter(own, requires_grad=False), group)
    assert_same(whole.view(torch.int16), bits.flatten(0, 1))
    dist.all_to_all_single(
        got := own.new_empty(2 * [1, 256][rank], 255), own, [[1, 256][rank]] * 2, [1, 256], group
    )
    assert_same(got.view(torch.int16), bits.split([1, 256], 1)[rank].flatten(0, 1))


def test_an_exact_call_keeps_every_bit():
    on_new_ranks(2, check_packed_codes)


def check_sends(device="cpu"):
    group, peer = start(device).get_group(), 1 - dist.get_rank()
    values = gaussian(2, 128, 256)
    own, expected = values[1 - peer].to(device), round_trip(values[peer], CODEC)

    def swap(own):
        inbox = torch.empty_like(own)
        batch = [dist.P2POp(dist.irecv, inbox, peer, group), dist.P2POp(dist.isend, own, peer, group)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return inbox * 1

    assert_same(swap(own).cpu(), expected)
    sent = mxcomm.stats()["tp.send"]
    assert (sent.calls, sent.raw_bytes, sent.codec) == (1, own.nbytes, CODEC)
    assert sent.encoded_bytes == len(mxcomm.encode(own.flatten(), CODEC))
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        with torch._dynamo.config.patch(enable_p2p_compilation=True):
            assert_same(torch.compile(swap, backend="aot_eager", fullgraph=True)(own).cpu(), expected)
        assert mxcomm.stats()["tp.send"].calls == 2
    with pytest.raises(RuntimeError, match="would round a parameter for good"):
        dist.isend(nn.Parameter(own), peer, group)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_sends_are_counted_and_decoded_once_they_have_arrived(device):
    on_new_ranks(2, check_sends, device, backend="gloo" if device == "cpu" else "nccl")


def test_exact_and_none_name_what_they_match():
    script = """
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, parallel

        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = nn.Sequential()
        model.lm_head = nn.Linear(256, 512)
        style = parallel.ColwiseParallel(output_layouts=Replicate())
        parallel.parallelize_module(model, mesh, {"lm_head": style})
        model(torch.randn(128, 256)).sum().backward()
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        fsdp.fully_shard(nn.Linear(256, 256), mesh=mesh)(torch.randn(4, 256)).sum().backward()
    """
    options = ["--compress", f"tp={CODEC},dp=none,grads=none", "--exact", "lm_head", "--exact", "nothing"]
    ended = jobs.run_text(script, options=options)
    assert not ended.compressed()
    assert ended.report["unmatched_patterns"] == ["nothing"]
    assert "grads" in ended.report["unmatched_targets"] and "dp" not in ended.report["unmatched_targets"]
    assert "Did you mean gradients" in ended.outputs[0]


@pytest.mark.skipif(
    not hasattr(getattr(dist, "config", None), "pipeline_per_edge_p2p"), reason="needs PyTorch 2.16"
)
def test_a_pipeline_with_a_group_for_each_edge():
    def env(rank):
        return {"TORCH_DISTRIBUTED_PIPELINE_PER_EDGE_P2P": 1}

    program = jobs.PARALLEL, "pipeline", "--depth", 2, "--width", 128, "--steps", 2, "--tokens", 1024
    ended = jobs.run(*program, options=["--compress", f"pp={CODEC}"], env=env)
    assert ended.compressed() == {("pp", "send", CODEC)}
