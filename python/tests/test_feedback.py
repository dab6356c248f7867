import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mxcomm
from support import assert_same, gaussian, needs_gpu, round_trip, route
from test_ddp import gradients, local_gradients, loss, network
from test_reduce import everyones

VERSION_1 = Path(__file__).with_name("testdata") / "feedback-v1.pt"


class Scale:
    def __init__(self, value):
        self.value = value

    def get_scale(self):
        return self.value


def cumulative_errors(collective, device="cpu", dtype=torch.float32):
    """Returns the relative error of the sum of 100 results, without feedback and with it."""
    size, errors = dist.get_world_size(), []
    steady = gaussian(size, 1000, seed=999)
    for options in ({}, {"feedback": mxcomm.ErrorFeedback(), "key": "weight"}):
        total = exact = 0
        for step in range(100):
            # Like gradients, the terms have a part that lasts and a part that is noise.
            terms = [(steady + 0.02 * noise).to(dtype) for noise in everyones(size, 1000, seed=step)]
            result, mean = terms[dist.get_rank()].to(device, copy=True), torch.stack(terms).double().mean(0)
            if collective == "all_reduce":
                mxcomm.all_reduce(result, dist.ReduceOp.AVG, **options)
            else:
                whole, result, mean = result, torch.empty_like(result[0]), mean[dist.get_rank()]
                mxcomm.reduce_scatter_tensor(result, whole, dist.ReduceOp.AVG, **options)
            total, exact = total + result.cpu().double(), exact + mean
        errors.append(((total - exact).norm() / exact.norm()).item())
    return errors


@pytest.mark.parametrize(
    ("collective", "size", "dtype"),
    [
        ("all_reduce", 2, torch.bfloat16),
        ("all_reduce", 3, torch.float32),
        ("reduce_scatter", 2, torch.float32),
    ],
)
def test_feedback_cuts_the_cumulative_error_twenty_times(ranks, collective, size, dtype):
    for without, with_feedback in ranks(size).run(cumulative_errors, collective, dtype=dtype):
        print(f"{collective} on {size} ranks: {without:.4f} without, {with_feedback:.5f} with")
        assert without >= 20 * with_feedback


def check_rebuilt_buckets(device="cpu"):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)

    twin, model, feedback = build(), DistributedDataParallel(build()), mxcomm.ErrorFeedback()
    state, orders = mxcomm.ddp.State(model, feedback=feedback), []

    def watch(state, bucket):
        orders.append([id(parameter) for parameter in bucket.parameters()])
        return mxcomm.ddp.hook(state, bucket)

    model.register_comm_hook(state, watch)
    owed = 0
    for step in range(2):
        own = nn.utils.parameters_to_vector(local_gradients(twin, lambda m: loss(m, step))).to(device)  # noqa: B023
        loss(model, step).backward()
        owed = owed + own - nn.utils.parameters_to_vector(gradients(model)).to(device)
        model.zero_grad()
    assert sorted(orders[0]) == sorted(orders[1]) and orders[0] != orders[1]

    # Over all ranks, each value's residuals are exactly what its results still lack.
    residuals = feedback.state_dict()["residuals"]
    kept = torch.cat([residuals[name] for name, _ in twin.named_parameters()]).to(device)
    for tensor in (owed, kept):
        dist.all_reduce(tensor)
    assert owed.abs().max() > 1e-3
    torch.testing.assert_close(kept, owed, rtol=0, atol=1e-6)


def test_residuals_follow_their_parameters_when_buckets_are_rebuilt(ranks):
    ranks(2).run(check_rebuilt_buckets)


def train(steps, checkpoint=None, with_feedback_state=True, device="cpu"):
    model = DistributedDataParallel(network(device), bucket_cap_mb=0.01)
    # The scale doubles just before the checkpoint, so the residuals are saved in another one.
    scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=3)
    optimizer, feedback = torch.optim.Adam(model.parameters()), mxcomm.ErrorFeedback(scaler)
    mxcomm.ddp.register(model, feedback=feedback)
    parts = [model, optimizer, scaler, feedback]
    if checkpoint:
        states = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for part, state in zip(parts if with_feedback_state else parts[:-1], states, strict=False):
            part.load_state_dict(state)
    for step in steps:
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.save([part.state_dict() for part in parts], saved := io.BytesIO())
    return nn.utils.parameters_to_vector(model.parameters()), saved.getvalue()


def check_resume(device="cpu"):
    unbroken, _ = train(range(6), device=device)
    _, checkpoint = train(range(3), device=device)
    assert_same(train(range(3, 6), checkpoint, device=device)[0], unbroken)
    assert not torch.equal(train(range(3, 6), checkpoint, False, device)[0], unbroken)


@pytest.mark.parametrize("size", [2, 3])
def test_three_steps_a_save_a_load_and_three_more_equal_six(ranks, size):
    ranks(size).run(check_resume)


def unscaled_results(scales):
    scaler = Scale(1.0)
    feedback, results = mxcomm.ErrorFeedback(scaler), []
    for step, scaler.value in enumerate(scales):
        tensor = everyones(100, seed=step)[dist.get_rank()] * scaler.value
        mxcomm.all_reduce(tensor, feedback=feedback, key="weight")
        results.append(tensor / scaler.value)
    return results


def test_residuals_follow_the_loss_scale(ranks):
    job = ranks(2)
    assert_same(job.run(unscaled_results, [1024.0, 4.0, 4.0, 65536.0]), job.run(unscaled_results, [1.0] * 4))


def continue_from_version_1():
    feedback = mxcomm.ErrorFeedback(Scale(2.0))
    feedback.load_state_dict(torch.load(VERSION_1, weights_only=True))
    result = torch.empty(16)
    mxcomm.reduce_scatter_tensor(result, torch.zeros(16), feedback=feedback, key="layer.weight")
    return result


def test_a_version_1_checkpoint_still_loads(ranks):
    # It was saved after one rank reduce-scattered these values at a loss scale of 8. Never write it again.
    values = torch.arange(16) * 0.8
    left_out = values - round_trip(values, "mx4:16")
    assert left_out.count_nonzero() > 10
    assert_same(ranks(1).run(continue_from_version_1)[0], round_trip(left_out / 4, "mx4:16"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"version": None}, "not the state_dict"),
        ({"scales": None}, "lacks scales"),
        ({"scales": {"layer.weight": 0.0}}, "loss scale 0"),
        ({"residuals": {"layer.weight": torch.tensor([torch.nan])}}, "finite"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(change, message):
    good, feedback = torch.load(VERSION_1, weights_only=True), mxcomm.ErrorFeedback()
    feedback.load_state_dict(good)
    with pytest.raises(ValueError, match=message):
        feedback.load_state_dict({key: value for key, value in (good | change).items() if value is not None})
    assert_same(feedback.state_dict(), good)


def check_misuse():
    feedback = mxcomm.ErrorFeedback()
    with pytest.warns(match=f"rank 0 of 1, but this is rank {dist.get_rank()} of 2"):
        feedback.load_state_dict(torch.load(VERSION_1, weights_only=True))
    assert not feedback.state_dict()["residuals"]
    mxcomm.all_reduce(gaussian(40), feedback=feedback, key="bias")
    before = feedback.state_dict()
    with pytest.raises(ValueError, match="'bias' has 40 values, but its tensor now has 41"):
        mxcomm.all_reduce(gaussian(41), feedback=feedback, key="bias")
    assert_same(feedback.state_dict(), before)


def test_another_ranks_state_is_dropped_and_another_size_is_refused(ranks):
    ranks(2).run(check_misuse)


@needs_gpu
def test_two_nccl_ranks(ranks):
    job = ranks(2, "nccl")
    job.run(check_rebuilt_buckets, "cuda")
    job.run(check_resume, "cuda")
    for collective in ("all_reduce", "reduce_scatter"):
        assert job.run(cumulative_errors, collective, "cuda") == ranks(2).run(cumulative_errors, collective)


def error_after_a_skipped_step(rebuilt):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.zeros(256) for _ in range(2))

        def forward(self, gradients):
            return sum(
                (weight * gradient).sum() for weight, gradient in zip(self.weights, gradients, strict=True)
            )

    model, scaler = DistributedDataParallel(Pair()), torch.amp.GradScaler("cpu")
    mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback(scaler))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    # DDP rebuilds its buckets after the first step, which moves the residuals.
    for step, spike in enumerate([False] * (0 if rebuilt else 2) + [True, False]):
        gradients = gaussian(2, 256, seed=step) * torch.tensor([[1000], [torch.inf]] if spike else 1)
        optimizer.zero_grad()
        scaler.scale(model(gradients)).backward()
        scaler.step(optimizer)
        scaler.update()
    return ((model.module.weights[0].grad - gradients[0]).norm() / gradients[0].norm()).item()


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_skipped_steps_residuals_are_dropped(ranks, rebuilt):
    assert max(ranks(2).run(error_after_a_skipped_step, rebuilt)) < 0.2


def check_refused_call():
    feedback, rank = mxcomm.ErrorFeedback(scaler := Scale(1024.0)), dist.get_rank()
    mxcomm.all_reduce(gaussian(256) * 1024, feedback=feedback, key="w")
    before, scaler.value = feedback.state_dict(), 1.0
    for collectives, key in (False, "w"), (False, "new"), (True, "w"):
        with route(collectives), pytest.raises(mxcomm.MismatchError):
            mxcomm.all_reduce(gaussian(256), codec=["mx4:8", "mx4:32"][rank], feedback=feedback, key=key)
        assert_same(feedback.state_dict(), before)
    feedback.reset()
    assert not feedback.state_dict()["residuals"]


def test_a_refused_call_changes_no_residual(ranks):
    ranks(2).run(check_refused_call)
