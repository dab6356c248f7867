"""Collectives under torch.compile. MXCOMM_TEST_INDUCTOR=1 runs most of these with Inductor, in minutes."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mxcomm
from mxcomm import functional
from mxcomm._core.call import PreparedCall
from mxcomm._ops import graph
from support import assert_same, forget, gaussian, needs_gpu

BACKEND = "inductor" if os.environ.get("MXCOMM_TEST_INDUCTOR") == "1" else "aot_eager"
AVG, MAX = dist.ReduceOp.AVG, dist.ReduceOp.MAX


def compile_anew(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": BACKEND} | options)


def outcome(function, x, *arguments):
    """Returns the results, the gradient, and the calls that were made in their order."""
    forget()
    torch.manual_seed(0)
    x = x.detach().clone().requires_grad_(x.requires_grad)
    with mock.patch.object(PreparedCall, "job", autospec=True, side_effect=PreparedCall.job) as start:
        results = function(x, *arguments)
        if wanted := [y for y in results if y.requires_grad]:
            torch.autograd.backward(wanted, [gaussian(*y.shape).to(y) for y in wanted])
    assert not graph._flights
    return (
        [y.detach().clone() for y in results],
        x.grad,
        [each.args[0].kind.what for each in start.call_args_list],
    )


def assert_alike(traced, function, *arguments):
    actual, expected = outcome(traced, *arguments), outcome(function, *arguments)
    assert actual[2] == expected[2]
    assert_same(actual[:2], expected[:2])
    return expected[2]


def sample(rows=8, device="cpu"):
    return gaussian(rows, 32, seed=dist.get_rank()).to(device).requires_grad_()


def every_collective(x, group=None, async_op=False, codec="mx4:8"):
    """Between the calls is only exact arithmetic, which a compiler cannot round differently."""
    how = {"group": group, "async_op": async_op, "codec": codec}

    def done(started):
        return started.wait() if async_op else started

    half = x.shape[0] // 2
    y = done(mxcomm.all_to_all(x * 2, **how))
    y = done(functional.all_gather(y.t(), 1, **how))
    y = done(functional.all_reduce(-y, AVG, **how))
    y = done(functional.reduce_scatter(y, AVG, -1, **how)).t()
    y = done(mxcomm.pooled_all_to_all(y, [half, half], [32, 32], average_gradients=True, **how))
    z = x.detach() * 4
    exchanged, shard, whole, most = torch.empty_like(z), z.new_empty(half, 32), torch.empty_like(z), z.long()
    done(mxcomm.all_to_all_single(exchanged, z, **how))
    done(mxcomm.all_reduce(exchanged[1:], AVG, **how))
    done(mxcomm.reduce_scatter_tensor(shard, exchanged, **how))
    done(mxcomm.all_gather_into_tensor(whole, shard, **how))
    done(mxcomm.all_reduce(most, MAX, **how))
    return y, whole, done(mxcomm.all_to_all(most, **how))


def check_every_collective(async_op, backend, device="cpu"):
    traced = compile_anew(every_collective, backend=backend, dynamic=True)
    assert len(assert_alike(traced, every_collective, sample(8, device), None, async_op)) == 15
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(traced, every_collective, sample(20, device), None, async_op)
        # The options are read when the graph runs.
        for options in {"warmup": 1}, {"enabled": False}:
            mxcomm.configure(**options)
            assert_alike(traced, every_collective, sample(12, device), None, async_op)


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective(ranks, async_op):
    ranks(2).run(check_every_collective, async_op, BACKEND)


def tempting(x):
    """Has calls that Inductor would like to drop, merge or reorder. It needs no C++ kernel."""
    how, z = {"codec": "mx4:8:stochastic=1"}, x.detach()
    slow = mxcomm.all_to_all(x, async_op=True, **how)
    functional.all_reduce(z[0])
    with torch.no_grad():  # In another order, only one of the large ones would be alive at a time.
        large = [functional.all_gather(z, **how) for _ in range(3)]
        small = [functional.all_reduce(each[0]) for each in large]
    return slow.wait(), *small


def check_order(device="cpu", mode="default"):
    traced = compile_anew(tempting, backend="inductor", mode=mode)
    for _ in range(4):  # CUDA graphs are replayed from the third call on.
        assert len(assert_alike(traced, tempting, sample(512, device))) == 9


def test_inductor_makes_each_call_once_and_in_order(ranks):
    ranks(2).run(check_order)


def check_groups():
    rank, world = dist.get_rank(), dist.group.WORLD
    alone, mesh = dist.new_group([0]), init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    first = DeviceMesh("cpu", [0])

    def function(x, group):
        mxcomm.all_reduce(y := x.detach().clone(), group=group)
        return functional.all_gather(x, group=group), y

    def filling(x, group):
        mxcomm.all_reduce(y := x.detach().clone(), group=group)
        return [y]

    traced = compile_anew(function, backend="eager")
    for group in (
        world,
        world.group_name,
        mesh["tp"],
        (mesh, 1),
        (mesh, 0),
        (mesh, "tp"),
        mesh.get_group("dp"),
    ):
        assert_alike(traced, function, sample(), group)
    traced = compile_anew(filling, backend="eager")
    for group in alone, first, world:
        assert len(assert_alike(traced, filling, sample(), group)) == (group is world or rank == 0)


def test_every_way_to_name_a_group(ranks):
    ranks(2).run(check_groups)


def check_splits(from_tensor):
    rank = dist.get_rank()

    def function(x, receives, sends):
        if from_tensor:
            receives, sends = receives.tolist(), sends.tolist()
        there = mxcomm.all_to_all(x, receives, sends, async_op=True).wait() * 2
        mxcomm.all_to_all_single(back := torch.empty_like(x), there, sends, receives)
        return there, back

    def step(table):
        receives, sends = torch.tensor(table)[:, rank], torch.tensor(table)[rank]
        splits = (receives, sends) if from_tensor else (receives.tolist(), sends.tolist())
        assert_alike(traced, function, sample(sum(table[rank])), *splits)

    traced = compile_anew(function)
    step([[2, 3], [4, 5]])
    step([[7, 6], [9, 8]])
    with torch.compiler.set_stance("fail_on_recompile"):
        for table in [[3, 3], [3, 3]], [[0, 5], [2, 1]], [[40, 1], [0, 9]]:
            step(table)
    step([[0, 2], [0, 0]])


@pytest.mark.parametrize("from_tensor", [False, True])
def test_splits_change_without_a_new_graph(ranks, from_tensor):
    ranks(2).run(check_splits, from_tensor)


def check_one_split_at_a_time():
    def function(x, sizes):
        return [mxcomm.all_to_all(x, sizes, sizes)]

    def step(own, other):
        sizes = [other, own] if dist.get_rank() else [own, other]
        assert_alike(traced, function, sample(own + other), sizes)

    traced = compile_anew(function, backend="eager")
    step(2, 3)
    step(4, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(4, 5)


def test_once_one_split_has_changed_all_may(ranks):
    ranks(2).run(check_one_split_at_a_time)


def check_one_rank_compiled():
    rank = dist.get_rank()

    def function(x):
        return [mxcomm.all_to_all(x, [[0, 2], [0, 2]][rank], [[0, 0], [2, 2]][rank])]

    # Rank 0's input needs no gradient, but rank 1 waits for its part in backward.
    x = sample(4) if rank else torch.empty(0, 32)
    assert len(assert_alike(function if rank else compile_anew(function), function, x)) == 2


def test_a_compiled_rank_with_no_input_serves_an_eager_one(ranks):
    ranks(2).run(check_one_rank_compiled)


def check_checkpointing():
    def block(x):
        y = functional.all_gather(x * 2, codec="int8:32", async_op=True).wait()
        return functional.reduce_scatter(y * y, codec="int8:32").square()

    def inside(x):
        return [checkpoint(block, x, use_reentrant=False) * 2]

    actual, expected = (outcome(f, sample()) for f in (compile_anew(inside), inside))
    assert_same(actual[:2], expected[:2])
    assert len(actual[2]) == 4  # The results are kept.

    def drawing(x):
        return mxcomm.all_to_all(x, codec="mx4:8:stochastic=1").square()

    traced = compile_anew(drawing)
    for again in False, True:
        around = [lambda x, f=f, r=again: [checkpoint(f, x, use_reentrant=r)] for f in (traced, drawing)]
        assert len(assert_alike(*around, sample())) == 3


def test_checkpointing_inside_and_around_a_graph(ranks):
    ranks(2).run(check_checkpointing)


def check_feedback():
    def function(x, feedback):
        mxcomm.all_reduce(y := x.detach().clone(), feedback=feedback, key="whole")
        mxcomm.reduce_scatter_tensor(shard := x.new_empty(4, 32), x, feedback=feedback, key="shard")
        return y, shard

    traced = compile_anew(function)
    for _ in range(2):
        ours, theirs = mxcomm.ErrorFeedback(), mxcomm.ErrorFeedback()
        for _ in range(3):
            assert_same(traced(sample(), ours), function(sample(), theirs))
        assert_same(ours.state_dict()["residuals"], theirs.state_dict()["residuals"])
        assert len(ours.state_dict()["residuals"]) == 2


def test_error_feedback(ranks):
    ranks(2).run(check_feedback)


class Summed(torch.autograd.Function):
    """How tensor-parallel code often reduces in forward."""

    @staticmethod
    def forward(ctx, x):
        mxcomm.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        mxcomm.all_reduce(grad)
        return grad


def check_writes_unseen_by_autograd():
    def both(x):
        return [Summed.apply(Copied.apply(x * 2) * 2) * 2]

    def backward_only(x):
        return [Copied.apply(x * 2) * 2]

    def bare(x):
        mxcomm.all_reduce(y := x * 2)
        return [y * y]

    def leaf(x):
        mxcomm.all_reduce(x)
        return [x.detach() * 2]

    for function in both, backward_only, bare, leaf:
        assert assert_alike(compile_anew(function), function, sample())


def test_writes_unseen_by_autograd(ranks):
    ranks(2).run(check_writes_unseen_by_autograd)


def check_graph_breaks():
    def across(x):
        pending = mxcomm.all_to_all(x * 2, async_op=True)
        torch._dynamo.graph_break()
        return [pending.wait() * 2]

    def future(x):
        work = mxcomm.all_reduce(y := x.detach() * 2, async_op=True)
        return [work.get_future().wait()[0] * 2, y]

    def overwrites_saved(x):
        mxcomm.all_reduce(y := x.relu())
        return [y * 2]

    def checkpointed(x):
        return [checkpoint(lambda x: mxcomm.all_to_all(x).square(), x, use_reentrant=False)]

    def premultiplied(x):
        mxcomm.all_reduce(y := x.detach() * 2, halving)
        return [y * 2]

    def bare_backend(x):
        return [mxcomm.all_to_all(x * 2, group=backend) * 2]

    def splits_in_a_tensor(x):
        return [mxcomm.all_to_all(x * 2, [4, 4], halves, dist.group.WORLD) * 2]

    halving, halves = dist._make_nccl_premul_sum(0.5), torch.tensor([4, 4])
    backend = dist.new_group()._get_backend(torch.device("cpu"))
    for function in (
        across,
        future,
        overwrites_saved,
        checkpointed,
        premultiplied,
        bare_backend,
        splits_in_a_tensor,
    ):
        assert assert_alike(compile_anew(function, fullgraph=False), function, sample())
    for function in premultiplied, bare_backend, splits_in_a_tensor:
        with pytest.raises(torch._dynamo.exc.Unsupported, match="to be traced, a collective needs"):
            compile_anew(function)(sample())

    traced = compile_anew(lambda x: mxcomm.all_to_all(x, async_op=True))
    assert_alike(lambda x: [traced(x).wait()], lambda x: [mxcomm.all_to_all(x)], sample())


def test_what_cannot_be_traced_breaks_the_graph(ranks):
    ranks(2).run(check_graph_breaks)


def check_compiled_autograd():
    from torch._dynamo import compiled_autograd

    def function(x):
        return [mxcomm.all_to_all(x * 2) * 2]

    for forward in function, compile_anew(function):
        with compiled_autograd._enable(torch.compile(backend="eager")):
            forward(x := sample())[0].backward(gaussian(8, 32))
        assert_same(x.grad, outcome(function, sample())[1])


def test_compiled_autograd(ranks):
    ranks(2).run(check_compiled_autograd)


class Experts(torch.nn.Module):
    """Is large enough for DDP to cut its graph up."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(*shape) for shape in [(32, 1024), (1024, 512), (512, 1024)]
        )

    def forward(self, x):
        pending = mxcomm.all_to_all(x := self.layers[0](x), codec="none", async_op=True)
        return self.layers[2](self.layers[1](x)) + pending.wait()


def check_ddp():
    models = [DistributedDataParallel(Experts(), bucket_cap_mb=1) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    for model in compile_anew(models[0], fullgraph=False), models[1]:
        model(sample()).sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))


def test_under_ddp(ranks):
    ranks(2).run(check_ddp)


def check_errors():
    traced = compile_anew(mxcomm.all_to_all)
    with pytest.raises(mxcomm.MismatchError, match="codec is mx4:8 on rank 0 and mx4:16 on rank 1"):
        traced(sample(), codec=["mx4:8", "mx4:16"][dist.get_rank()])
    with pytest.raises(ValueError, match="input_split_sizes sum to 3, but the input has 8 rows"):
        traced(sample(), [4, 4], [1, 2])
    with pytest.raises(ValueError, match=r"needs an input of shape \[4, 32\]"):
        compile_anew(mxcomm.pooled_all_to_all)(sample(), [2, 2], [32, 32])
    with pytest.raises(ValueError, match=r"the output is torch\.float16"):
        compile_anew(mxcomm.all_to_all_single, fullgraph=False)(sample().half(), sample())


def test_errors_are_those_of_eager_calls(ranks):
    ranks(2).run(check_errors)


@needs_gpu
@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_on_nccl(ranks, async_op):
    ranks(2, "nccl").run(check_every_collective, async_op, "inductor", "cuda")


def check_cuda_graphs():
    traced = compile_anew(every_collective, backend="inductor", mode="reduce-overhead")
    for step in range(4):
        assert len(assert_alike(traced, every_collective, sample(8, "cuda") + step, None, True)) == 15
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None


@needs_gpu
def test_cuda_graphs_leave_the_calls_out(ranks):
    ranks(2, "nccl").run(check_cuda_graphs)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_order_on_nccl(ranks, mode):
    ranks(2, "nccl").run(check_order, "cuda", mode)
