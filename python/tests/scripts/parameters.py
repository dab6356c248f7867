"""Prints which parameters were gathered, and which gradients reduced, with no rounding."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor


class Layer(nn.Module):
    """Its gradients are the given ones, and it notes the values that it saw."""

    def __init__(self, rows):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(rows, 201)), nn.Parameter(torch.randn(rows))

    def forward(self, weight, bias):
        self.seen = {"weight": self.weight.detach().clone(), "bias": self.bias.detach().clone()}
        return (self.weight * weight).sum() + (self.bias * bias).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.tail = nn.ModuleList([Layer(131), Layer(150)]), Layer(99), Layer(140)

    def forward(self, gradients):
        layers = {name: module for name, module in self.named_modules() if isinstance(module, Layer)}
        return sum(m(gradients[f"{name}.weight"], gradients[f"{name}.bias"]) for name, m in layers.items())


def gradients_of(rank):
    """They have so few bits that a sum of them is exact in any order."""
    torch.manual_seed(1 + rank)
    return {name: (torch.randn_like(p) * 2**12).round() for name, p in start.items()}


def close(actual, expected):
    assert (actual - expected).norm() < 0.3 * expected.norm()
    return torch.equal(actual, expected)


def main(kind):
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, ranks // 2) if "hsdp" in kind else (ranks,), mesh_dim_names=None)
    wrapped = model
    if kind == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    elif kind == "replicate":
        replicate(model)
    elif kind.endswith("1"):
        strategy = fsdp.ShardingStrategy[
            {"hsdp1": "HYBRID_SHARD", "nosh1": "NO_SHARD"}.get(kind, "FULL_SHARD")
        ]
        options = {"device_id": torch.device("cpu"), "device_mesh": mesh, "use_orig_params": True}
        wrapped = fsdp.FullyShardedDataParallel(model, None, strategy, **options)
    else:
        mesh = init_device_mesh("cpu", mesh.shape, mesh_dim_names=("replicas", "shards")[-mesh.ndim :])
        for module in model.body[0], model:
            fsdp.fully_shard(module, mesh=mesh)
    for _ in range(2):
        wrapped.zero_grad()
        wrapped(gradients_of(dist.get_rank())).backward()

    def gradients():
        return {
            n: p.grad.full_tensor() if isinstance(p, DTensor) else p.grad.clone()
            for n, p in model.named_parameters()
        }

    if kind.endswith("1"):
        with wrapped.summon_full_params(wrapped, with_grads=True):
            reduced = gradients()
    else:
        reduced = gradients()
    terms = [gradients_of(rank) for rank in range(ranks)]
    seen = {
        name: model.get_submodule(name.rpartition(".")[0]).seen[name.rpartition(".")[2]] for name in start
    }
    exact = {
        "weights": [name for name in start if close(seen[name], start[name])],
        "gradients": [name for name in start if close(reduced[name], sum(t[name] for t in terms) / ranks)],
    }
    print("exact:", json.dumps(exact))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
start = {name: p.detach().clone() for name, p in model.named_parameters()}
main(sys.argv[1])
dist.destroy_process_group()
