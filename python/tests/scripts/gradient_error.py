"""Prints the true errors of the optimizer's gradients: gradient_error.py KIND DEVICE MICRO-BATCHES STEPS

A copy of the model computes each step's exact gradient from all ranks' batches.
"""

import copy
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

kind, device, micro_batches, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential()
for name, layer in (
    ("words", nn.Embedding(512, 256)),
    ("up", nn.Linear(256, 512)),
    ("[odd]", nn.Linear(512, 256)),
):
    model.add_module(name, nn.Sequential(layer, nn.Tanh()))
twin = copy.deepcopy(model.to(device))
if kind == "ddp":
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
else:
    shape, names = ((2, ranks // 2), ("replicas", "shards")) if kind == "hsdp" else ((ranks,), ("shards",))
    mesh = dist.init_device_mesh(torch.device(device).type, shape, mesh_dim_names=names)
    for module in *model, model:
        wrapped = fsdp.fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 0.0)


def loss(of, step, micro_batch, rank):
    draws = torch.Generator().manual_seed(1000 * step + 10 * micro_batch + rank)
    # The ranks' gradients are alike in part, and those of the words cancel out in pairs of ranks.
    words = torch.randint(512, (256,), generator=draws).to(device)
    return (of(words) - 0.3).square().mean() * (1 if rank % 2 else -0.5)


errors, by_name = [], {}
for step in range(steps):
    for micro_batch in range(micro_batches):
        loss(wrapped, step, micro_batch, rank).backward()
        for other in range(ranks):
            (loss(twin, step, micro_batch, other) / ranks).backward()
    squares = torch.zeros(2)
    for (name, ours), exact in zip(model.named_parameters(), twin.parameters(), strict=True):
        whole = ours.grad if kind == "ddp" else ours.grad.full_tensor()
        own = torch.stack([(whole - exact.grad).square().sum(), exact.grad.square().sum()]).cpu()
        squares, by_name[name] = squares + own, by_name.get(name, 0) + own
    errors.append(float((squares[0] / squares[1]).sqrt()))
    optimizer.step()
    optimizer.zero_grad()
    twin.zero_grad()
by_name = {name: float((error / size).sqrt()) for name, (error, size) in by_name.items()}
print("found:", json.dumps([sum(errors) / steps, by_name]), flush=True)
dist.destroy_process_group()
