import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxcomm
from support import assert_same, gaussian, needs_gpu, round_trip


class Nested(nn.Module):
    """No size divides by 2, 3 or a group, and `spare` is used only on request."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.spare = nn.Linear(11, 37), nn.Linear(37, 37)
        self.block = nn.Sequential(nn.Tanh(), nn.Linear(37, 53), nn.Tanh(), nn.Linear(53, 7))
        self.first.bias.requires_grad_(False)

    def forward(self, seed, spare=True):
        x = self.first(gaussian(8, 11, seed=100 * seed + dist.get_rank()).to(self.first.weight))
        return self.block(self.spare(x) if spare else x).float().square().mean()


def sharded(device="cpu", mesh=None, **options):
    model = Nested().to(device)
    mesh = mesh or init_device_mesh(device, (dist.get_world_size(),))
    for unit in (model.block[1], model.block, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def gradients(model, seed=0, spare=True, scale=1):
    """Returns this rank's shard of each gradient."""
    model.zero_grad()
    (model(seed, spare) * scale).backward()
    return {
        name: p.grad.to_local().cpu().clone() for name, p in model.named_parameters() if p.grad is not None
    }


def errors(actual, exact):
    assert actual.keys() == exact.keys()
    return [((actual[n] - exact[n]).norm() / exact[n].norm()).item() for n in exact if n.endswith("weight")]


def check_every_unit(device="cpu", dtype=None, replicas=0):
    mesh = None
    if replicas:
        mesh = init_device_mesh(device, (replicas, 2), mesh_dim_names=("replicate", "shard"))
    stock, model = (sharded(device, mesh, mp_policy=MixedPrecisionPolicy(dtype)) for _ in range(2))
    mxcomm.fsdp.register(model)
    for seed in range(2):
        assert all(0.03 < error < 0.25 for error in errors(gradients(model, seed), gradients(stock, seed)))
    assert mxcomm.stats()["fsdp"].calls == 6


@pytest.mark.parametrize(
    ("size", "options"),
    [(3, {}), (2, {"dtype": torch.bfloat16}), (2, {"dtype": torch.float16}), (4, {"replicas": 2})],
    ids=str,
)
def test_nested_units_are_all_compressed(ranks, size, options):
    ranks(size).run(check_every_unit, **options)


def check_exact_cases(device="cpu"):
    stock, model = sharded(device), sharded(device)
    mxcomm.fsdp.register(model)
    mxcomm.configure(warmup=2)
    for step in range(3):
        assert (max(errors(gradients(model), gradients(stock))) == 0) == (step < 2)
    mean = gradients(model)
    for unit in (model.block[1], model.block, model):
        unit.set_gradient_divide_factor(8)
    assert_same(gradients(model, scale=4), mean)


def test_the_warm_up_and_a_divide_factor(ranks):
    ranks(2).run(check_exact_cases)


def check_feedback(device="cpu"):
    def totals(model, steps):
        # One step leaves a parameter out, which moves the others in FSDP's buffer.
        results = [gradients(model, spare=step != 5) for step in steps]
        return {name: sum(result.get(name, 0) for result in results) for name in results[0]}

    stock, model, resumed = (sharded(device) for _ in range(3))
    feedback, loaded = mxcomm.ErrorFeedback(), mxcomm.ErrorFeedback()
    mxcomm.fsdp.register(model, feedback=feedback)
    assert max(errors(totals(model, range(30)), totals(stock, range(30)))) < 0.01

    torch.save(feedback.state_dict(), saved := io.BytesIO())
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    assert state["residuals"].keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    loaded.load_state_dict(state)
    mxcomm.fsdp.register(resumed, feedback=loaded)
    assert_same(totals(resumed, range(2)), totals(model, range(2)))


def test_feedback_is_kept_by_parameter_and_resumes(ranks):
    ranks(2).run(check_feedback)


def test_an_unsharded_model_is_refused():
    with pytest.raises(TypeError, match="fully_shard"):
        mxcomm.fsdp.register(Nested())


@needs_gpu
def test_two_nccl_ranks(ranks):
    job = ranks(2, "nccl")
    job.run(check_every_unit, "cuda")
    job.run(check_every_unit, "cuda", torch.bfloat16)
    job.run(check_exact_cases, "cuda")
    job.run(check_feedback, "cuda")


class Unequal(nn.Module):
    """Its gradients are a thousand times apart, and the second parameter may have none."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(n) for n in (2008, 14, 24))

    def forward(self, used=(0, 1, 2)):
        return sum((self.weights[i] * [1024, 32, 1][i]).sum() for i in used)


def check_neighbours(model, used=(0, 1, 2)):
    model.zero_grad()
    model(used).backward()
    for i in used:
        assert (model.weights[i].grad.full_tensor() == [1024, 32, 1][i]).all()


def check_groups_by_parameter(feedback):
    model = fully_shard(Unequal(), mesh=init_device_mesh("cpu", (2,)))
    mxcomm.fsdp.register(model, feedback=mxcomm.ErrorFeedback() if feedback else None)
    for used in (0, 1, 2), (0, 2), (0, 1, 2):
        check_neighbours(model, used)
    assert mxcomm.stats()["fsdp"].codec == "mx4:16"


@pytest.mark.parametrize("feedback", [False, True])
def test_no_group_spans_two_parameters(ranks, feedback):
    ranks(2).run(check_groups_by_parameter, feedback)


def check_mixed_types():
    model = Unequal()
    model.weights[1].grad_dtype = torch.bfloat16
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    mxcomm.fsdp.register(
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy),
        feedback=mxcomm.ErrorFeedback(),
    )
    for _ in range(2):
        check_neighbours(model)
    assert [weight.grad.dtype for weight in model.weights] == [torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.skipif(
    torch.__version__ < "2.16", reason="needs PyTorch 2.16, whose FSDP orders a buffer by type"
)
def test_a_buffer_in_the_order_of_its_types(ranks):
    ranks(2).run(check_mixed_types)


def check_meshes_by_parameter():
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
    from torch.distributed.tensor import Shard

    model, experts = Unequal(), FSDPMeshInfo(DeviceMesh.from_group(dist.new_group(), "cpu"), 0)

    def place(parameter):
        return ShardPlacementResult(Shard(0), experts) if len(parameter) == 24 else None

    fully_shard(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("dp",)), shard_placement_fn=place)
    mxcomm.fsdp.register(model, feedback=mxcomm.ErrorFeedback())
    check_neighbours(model)
    assert mxcomm.stats()["fsdp"].calls == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs PyTorch 2.13, for a mesh of a parameter's own")
def test_parameters_with_meshes_of_their_own(ranks):
    ranks(2).run(check_meshes_by_parameter)


def check_replicas_alone():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    with pytest.warns(match="mxcomm compresses nothing"):
        mxcomm.fsdp.register(sharded(mesh=mesh))


def test_replicas_alone_are_said_to_stay_uncompressed(ranks):
    ranks(2).run(check_replicas_alone)


def check_options():
    torch.manual_seed(0)
    layers = [nn.Linear(256, 256), nn.Linear(256, 256)]
    plain, inputs = copy.deepcopy(model := nn.Sequential(*layers)), gaussian(8, 256)
    seen = []
    for layer in layers:
        layer.register_forward_pre_hook(lambda m, _: seen.append((m.weight.clone(), m.bias.clone())))
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    with pytest.raises(ValueError, match="no parameter's name matches 'head'"):
        mxcomm.fsdp.register(model, exact=["1", "head"])
    mxcomm.fsdp.register(model, weights="int8:128", hsdp=True, exact="1.weight")
    for each in model, plain:
        each(inputs).square().mean().backward()
    assert_same(
        seen[0], (round_trip(plain[0].weight.data.view(-1), "int8:128").view(256, 256), plain[0].bias)
    )
    assert_same(seen[1], (plain[1].weight, plain[1].bias))
    errors = [
        (a.weight.grad.full_tensor() - b.weight.grad).norm() / b.weight.grad.norm()
        for a, b in zip(model, plain, strict=True)
    ]
    assert errors[1] < 0.02 < 0.1 < errors[0] < 0.25
    return {name: stats.codec for name, stats in mxcomm.stats().items() if not name.endswith(".exact")}


def test_weights_and_replicas_are_compressed_on_request(ranks):
    expected = {"fsdp": "mx4:16", "fsdp.all_gather": "int8:128", "fsdp.all_reduce": "mx4:16"}
    assert ranks(4).run(check_options) == [expected] * 4


def check_switched_off():
    mxcomm.configure(enabled=False)
    exact, model = gradients(sharded()), sharded()
    mxcomm.fsdp.register(model)
    for name, gradient in gradients(model).items():
        assert_same(gradient, exact[name])
    seen = mxcomm.stats()["fsdp"]
    assert (seen.calls, seen.codec) == (3, "none")


def test_when_switched_off_the_units_are_exact_and_still_counted(ranks):
    ranks(2).run(check_switched_off)
