import copy
import itertools
import pickle
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mxcomm
from mxcomm._core.call import PreparedCall
from support import assert_same, gaussian, needs_gpu, round_trip


def network(device="cpu", dtype=torch.float32, widths=(10, 70, 130, 3)):
    torch.manual_seed(0)
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(device, dtype)


def loss(model, step, rank=None):
    first = next(model.parameters())
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return model(gaussian(8, first.shape[1], seed=seed).to(first)).float().square().mean()


def gradients(model):
    return [None if p.grad is None else p.grad.detach().cpu().clone() for p in model.parameters()]


def local_gradients(model, compute):
    model.zero_grad()
    compute(model).backward()
    return gradients(model)


def expected_mean(by_rank, codec="mx4:16"):
    """Each parameter's gradients are rounded, averaged in float32 and rounded, whatever the buckets."""
    means = []
    for terms in zip(*by_rank, strict=True):
        like = next((term for term in terms if term is not None), None)
        if like is None:
            means.append(None)
            continue
        total = sum(round_trip(term.flatten().float(), codec) for term in terms if term is not None)
        means.append(round_trip(total * (1 / len(by_rank)), codec).view_as(like).to(like.dtype))
    return means


def check_gradients(device="cpu", dtype=torch.float32, plain=False, **options):
    twin, model = network(device, dtype), DistributedDataParallel(network(device, dtype), **options)
    if plain:
        model.register_comm_hook(mxcomm.ddp.State(), mxcomm.ddp.hook)
    else:
        mxcomm.ddp.register(model)
    for step in range(3):
        by_rank = [local_gradients(twin, lambda m: loss(m, step, r)) for r in range(dist.get_world_size())]  # noqa: B023
        assert_same(local_gradients(model, lambda m: loss(m, step)), expected_mean(by_rank))  # noqa: B023
    return mxcomm.stats()["ddp"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"plain": True},
        {"dtype": torch.bfloat16},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_gradients_are_the_rounded_mean(ranks, options):
    ranks(3).run(check_gradients, bucket_cap_mb=0.001, **options)


def test_many_buckets_do_not_hang(ranks):
    assert ranks(2).run(train_many_buckets)[0] > 100


def train_many_buckets(device="cpu"):
    # Looking for unused parameters puts DDP's own collectives among ours.
    module = network(device, widths=[16] * 40)
    model = DistributedDataParallel(module, bucket_cap_mb=0.0001, find_unused_parameters=True)
    mxcomm.ddp.register(model)
    for step in range(4):
        loss(model, step).backward()
    return mxcomm.stats()["ddp"].calls


def check_overlap():
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    mxcomm.ddp.register(model)
    for step in range(2):  # DDP then has several buckets.
        loss(model, step).backward()
    backward_went_on, reduced = threading.Event(), threading.Event()
    run = PreparedCall.run

    def held_back(*args):
        assert backward_went_on.wait(60), "the hook blocks backward"
        run(*args)
        reduced.set()

    def at_first_layer(grad):
        backward_went_on.set()
        assert reduced.wait(60), "no bucket is reduced before backward ends"

    model.module[0].weight.register_hook(at_first_layer)
    with mock.patch.object(PreparedCall, "run", held_back):
        loss(model, 2).backward()


def test_buckets_are_reduced_while_backward_goes_on(ranks):
    ranks(2).run(check_overlap)


def check_no_sync(device="cpu"):
    twin, model = network(device), DistributedDataParallel(network(device))
    mxcomm.ddp.register(model)
    with model.no_sync():
        loss(model, 0).backward()
    assert "ddp" not in mxcomm.stats()
    loss(model, 1).backward()
    by_rank = []
    for rank in range(2):
        twin.zero_grad()
        for step in range(2):
            loss(twin, step, rank).backward()
        by_rank.append(gradients(twin))
    assert_same(gradients(model), expected_mean(by_rank))


def test_no_sync_sends_nothing_and_accumulates_exactly(ranks):
    ranks(2).run(check_no_sync)


def check_join(feedback, device="cpu"):
    twin, model = network(device), DistributedDataParallel(network(device), bucket_cap_mb=0.001)
    mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback() if feedback else None)
    with model.join():
        for step in range(1 + 3 * dist.get_rank()):
            actual = local_gradients(model, lambda m: loss(m, step))  # noqa: B023
    if dist.get_rank() == 1:
        own = local_gradients(twin, lambda m: loss(m, 3))
        expected = expected_mean([[None] * len(own), own])
        if feedback:
            assert 0 < (actual[2] - expected[2]).norm() < 0.3 * expected[2].norm()
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize("feedback", [False, True])
def test_a_rank_that_has_joined_counts_as_zeros(ranks, feedback):
    ranks(2).run(check_join, feedback)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(5, 7) for _ in range(3))

    def forward(self, rank):
        return self.branches[rank](gaussian(4, 5, seed=rank).to(self.branches[0].bias)).square().mean()


def check_unused(device="cpu"):
    twin, model = (
        Branches().to(device),
        DistributedDataParallel(Branches().to(device), find_unused_parameters=True),
    )
    mxcomm.ddp.register(model)
    expected = expected_mean([local_gradients(twin, lambda m: m(r)) for r in range(2)])  # noqa: B023
    assert expected[-1] is None
    for _ in range(2):
        assert_same(local_gradients(model, lambda m: m(dist.get_rank())), expected)


def test_unused_parameters(ranks):
    ranks(2).run(check_unused)


def check_sparse():
    def build():
        torch.manual_seed(0)
        return DistributedDataParallel(nn.Sequential(nn.Embedding(9, 20, sparse=True), nn.Linear(20, 20)))

    stock, model = build(), build()
    mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback())
    for _ in range(2):
        exact, actual = (
            local_gradients(ddp, lambda m: m(torch.tensor([1, 2 + dist.get_rank()])).square().sum())
            for ddp in (stock, model)
        )
        assert actual[0].is_sparse
        assert_same(actual[0].to_dense(), exact[0].to_dense())
        assert 0 < (actual[1] - exact[1]).norm() < 0.3 * exact[1].norm()


def test_sparse_buckets_pass_uncompressed(ranks):
    ranks(2).run(check_sparse)


def train_through_an_infinity(feedback, device="cpu"):
    """Returns which steps changed the weights, the losses and the last scale."""
    model, scaler = DistributedDataParallel(network(device)), torch.amp.GradScaler(device, init_scale=1024)
    mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback(scaler) if feedback else None)
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.1), 0

    def overflow(grad):
        if (step, dist.get_rank()) == (2, 1):
            grad = grad.clone()
            grad[5, 5] = torch.inf
        return grad

    model.module[2].weight.register_hook(overflow)
    moved, losses = [], []
    for step in range(8):  # noqa: B007
        before = nn.utils.parameters_to_vector(model.parameters())
        optimizer.zero_grad()
        losses.append(loss(model, 0))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, nn.utils.parameters_to_vector(model.parameters())))
    assert moved == [True, True, False, *[True] * 5]
    assert losses[-1] < losses[3] == losses[2]
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("feedback", [False, True])
def test_one_infinity_skips_exactly_that_step_on_every_rank(ranks, feedback):
    ranks(3).run(train_through_an_infinity, feedback)


def check_warm_up(device="cpu"):
    mxcomm.configure(warmup=3)
    stock, model = (DistributedDataParallel(network(device), bucket_cap_mb=0.001) for _ in range(2))
    mxcomm.ddp.register(model)
    for step in range(4):
        exact, actual = (local_gradients(ddp, lambda m: loss(m, step)) for ddp in (stock, model))  # noqa: B023
        assert all(map(torch.equal, exact, actual)) == (step < 3)


def test_the_warm_up_counts_steps_not_buckets(ranks):
    ranks(2).run(check_warm_up)


def check_subgroup():
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        twin, model = network(), DistributedDataParallel(network(), process_group=group)
        mxcomm.ddp.register(model)
        by_rank = [local_gradients(twin, lambda m: loss(m, 0, r)) for r in range(2)]  # noqa: B023
        assert_same(local_gradients(model, lambda m: loss(m, 0)), expected_mean(by_rank))


def test_the_hook_uses_the_models_group(ranks):
    ranks(3).run(check_subgroup)


def check_errors():
    with pytest.raises(TypeError, match="DistributedDataParallel first"):
        mxcomm.ddp.register(network())
    with pytest.raises(ValueError, match="needs the model"):
        mxcomm.ddp.State(feedback=mxcomm.ErrorFeedback())
    model, feedback = DistributedDataParallel(network()), mxcomm.ErrorFeedback()
    with pytest.raises(ValueError, match="mx5"):
        mxcomm.ddp.register(model, codec="mx5")
    mxcomm.ddp.register(model, codec=["mx4:8", "mx4:16"][dist.get_rank()], feedback=feedback)
    copy.deepcopy(model)
    with pytest.raises(ValueError, match="another model"):
        mxcomm.ddp.register(DistributedDataParallel(network()), feedback=feedback)
    with pytest.raises(RuntimeError, match="codec is mx4:8 on rank 0 and mx4:16 on rank 1"):
        loss(model, 0).backward()


def check_late_disagreement():
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    mxcomm.ddp.register(model)
    for step in range(3):
        loss(model, step).backward()
    mxcomm.configure(min_bytes=dist.get_rank())
    with pytest.raises(RuntimeError, match="min_bytes is 0 on rank 0 and 1 on rank 1"):
        loss(model, 3).backward()
    mxcomm.configure(min_bytes=0)
    check_gradients()


def test_ranks_that_come_to_disagree_send_no_bucket(ranks):
    ranks(2).run(check_late_disagreement)


def test_mistakes_are_named(ranks):
    ranks(2).run(check_errors)


@needs_gpu
def test_two_nccl_ranks(ranks):
    job = ranks(2, "nccl")
    for options in ({}, {"dtype": torch.bfloat16}, {"gradient_as_bucket_view": True}):
        stats = job.run(check_gradients, "cuda", bucket_cap_mb=0.001, **options)
        assert stats[0].kernel != mxcomm.kernel("cpu")
    for check in (train_many_buckets, check_no_sync, check_unused, check_warm_up):
        job.run(check, "cuda")
    for feedback in (False, True):
        job.run(check_join, feedback, "cuda")
        job.run(train_through_an_infinity, feedback, "cuda")


def check_python_reducer():
    from torch._dynamo import compiled_autograd

    mxcomm.configure(warmup=1)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        twin, model = network(), DistributedDataParallel(network())
        mxcomm.ddp.register(model)
        compiled = torch.compile(model, backend="eager")
        for step, codec in enumerate(["none", "mx4:16"]):
            by_rank = [local_gradients(twin, lambda m: loss(m, step, r)) for r in range(2)]  # noqa: B023
            with compiled_autograd._enable(torch.compile(backend="eager")):
                actual = local_gradients(compiled, lambda m: loss(m, step))  # noqa: B023
            assert_same(actual, expected_mean(by_rank, codec))
    torch.compiler.reset()


def test_the_hook_under_the_python_reducer(ranks):
    ranks(2).run(check_python_reducer)


def check_pickled_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        state = pickle.loads(pickle.dumps(mxcomm.ddp.State(process_group=group)))
        twin, model = network(), DistributedDataParallel(network(), process_group=group)
        model.register_comm_hook(copy.deepcopy(state), mxcomm.ddp.hook)
        by_rank = [local_gradients(twin, lambda m: loss(m, 0, r)) for r in (0, 2)]  # noqa: B023
        assert_same(local_gradients(model, lambda m: loss(m, 0)), expected_mean(by_rank))


def test_a_subgroups_state_can_be_pickled(ranks):
    ranks(3).run(check_pickled_subgroup)


def check_switched_off():
    mxcomm.configure(enabled=False)
    stock, model = DistributedDataParallel(network()), DistributedDataParallel(network())
    mxcomm.ddp.register(model)
    for each in stock, model:
        loss(each, 0).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    seen = mxcomm.stats()["ddp"]
    assert (seen.calls, seen.codec) == (1, "none")


def test_when_switched_off_the_buckets_are_exact_and_still_counted(ranks):
    ranks(2).run(check_switched_off)
