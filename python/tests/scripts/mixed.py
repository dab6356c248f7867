"""Shards a model in two dimensions, with the options that large jobs use, and prints its gradients' error."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

way, device = sys.argv[1], torch.device(sys.argv[2])
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
torch.manual_seed(0)
blocks = [
    nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256)) for _ in range(3)
]
model, inputs = nn.Sequential(*blocks).to(device), torch.randn(4, 2, 256, 256).to(device)
model[0][0].weight.requires_grad_(False)
plain = copy.deepcopy(model)

options = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
if way == "tensor":
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    parallel.parallelize_module(
        model, mesh["tp"], {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    )
    options["mesh"], inputs = mesh["dp"], inputs[:2]
else:
    options |= {"mesh": init_device_mesh(device.type, (4,)), "reshard_after_forward": 2}
for index, block in enumerate(model):
    model[index] = checkpoints.checkpoint_wrapper(
        torch.compile(block, backend="aot_eager") if index == 2 else block
    )
    fsdp.fully_shard(model[index], **options)
    if device.type == "cuda":  # gloo has no PREMUL_SUM.
        model[index].set_gradient_divide_factor(0.5)
fsdp.fully_shard(model, **options)

for part, batch in enumerate(inputs[options["mesh"].get_local_rank()]):
    model.set_requires_gradient_sync(part == 1)
    model(batch).float().sin().sum().backward()
(plain(inputs).sin().sum() / (0.5 if device.type == "cuda" else len(inputs))).backward()
pairs = [
    (a.grad.full_tensor(), b.grad)
    for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    if a.requires_grad
]
print("error", max(((a - b).norm() / b.norm()).item() for a, b in pairs))
dist.destroy_process_group()
