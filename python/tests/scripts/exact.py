"""Trains a step, and checks that losses, norms and checkpoints hold the ranks' own values."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, parallel

WIDTH = 256


def build():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    nn.init.normal_(block[1].weight)
    return nn.Sequential(block, nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def whole(tensor):
    """Gathers a DTensor's shards as Python objects, which no codec touches."""
    if not isinstance(tensor, DTensor) or tensor.placements[0].is_replicate():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
    dist.all_gather_object(parts := [None] * dist.get_world_size(), tensor.to_local().detach().cpu())
    return torch.cat(parts, tensor.placements[0].dim)


def check_saved(model, expected):
    same(
        {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()},
        expected,
    )
    same(states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True)), expected)
    dcp.save(states.get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(loaded := {name: torch.empty_like(t) for name, t in expected.items()}, checkpoint_id=folder)
    same(loaded, expected)
    dist.barrier()


def check_step(model):
    """Each kind of pass leaves the weights as they were, and a backward pass leaves a true norm."""
    plain, inputs = build().to(device), torch.randn(256, WIDTH, device=device)
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            error = ((model(inputs) - plain(inputs)).norm() / plain(inputs).norm()).item()
        assert 1e-4 < error < 0.05, error
        if kind == "fsdp2" and mode is torch.no_grad:
            same({name: whole(p).data for name, p in model.named_parameters()}, plain.state_dict())
        check_saved(model, plain.state_dict())
    model(inputs).square().mean().backward()
    if kind == "fsdp1":
        dist.all_gather_object(parts := [None] * dist.get_world_size(), [p.grad for p in model.parameters()])
        grads, norm = [g for part in parts for g in part if g is not None], model.clip_grad_norm_(1e9)
    else:
        sharded = [p for p in model.parameters() if isinstance(p, DTensor)]
        grads, norm = [whole(p.grad) for p in sharded], nn.utils.clip_grad_norm_(sharded, 1e9).full_tensor()
    exact = torch.cat([grad.flatten().cpu() for grad in grads]).double().norm()
    torch.testing.assert_close(norm.item(), exact.item(), rtol=1e-5, atol=0)
    dist.all_reduce(metrics := torch.full((256, 256), 1 + 2**-20, device=device), group=mesh.get_group())
    same(metrics.unique().item(), 2 + 2**-19)
    return plain, inputs


class Head(nn.Module):
    """Takes a loss over a sharded vocabulary inside its own forward pass."""

    def forward(self, logits, targets):
        with parallel.loss_parallel():
            sharded = DTensor.from_local(logits.chunk(2, 1)[dist.get_rank()], mesh, [Shard(1)])
            return nn.functional.cross_entropy(sharded, targets).full_tensor()


def fsdp1():
    for options in {}, {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}:
        policy = ModuleWrapPolicy([nn.Sequential])
        model = fsdp.FullyShardedDataParallel(build(), auto_wrap_policy=policy, device_id=device, **options)
        plain, inputs = check_step(model)
        for _ in range(2):  # The second would show what the first wrote back.
            model(inputs)
            with model.summon_full_params(model):
                same({name: p.data for name, p in model.named_parameters()}, plain.state_dict())


def fsdp2():
    model = build().to(device)
    for module in model[0], model:
        fsdp.fully_shard(module, mesh=mesh)
    plain, inputs = check_step(model)
    model(inputs)
    model.unshard()
    same(model[1].weight.data, plain[1].weight.data)


def tensor():
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    check_step(parallel.parallelize_module(build().to(device), mesh, plan))
    logits, targets = torch.randn(128, 32, 512, device=device), torch.randint(32, (128, 512), device=device)
    logits, targets = logits.transpose(1, 2).flatten(0, 1), targets.flatten()
    torch.testing.assert_close(Head()(logits, targets), nn.functional.cross_entropy(logits, targets))


kind, folder, device = sys.argv[1], sys.argv[2], torch.device(sys.argv[3])
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("tp",))
globals()[kind]()
dist.destroy_process_group()
