"""Uses DDP and FSDP in ways that touch their hooks, and prints the gradient's error: hooks.py WAY"""

import copy
import pickle
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

way = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(0)
rank, inputs, layer = dist.get_rank(), torch.randn(2, 8, 256), nn.Linear(256, 256, bias=False)
(plain := copy.deepcopy(layer))(inputs[0] if way == "join" else inputs).square().mean().backward()


def step(model):
    model.zero_grad()
    model(inputs[rank]).square().mean().backward()


if way == "fsdp2":
    fsdp.fully_shard(layer)
    layer.set_all_reduce_hook(lambda shard: dist.all_reduce(shard.clone()))
    step(layer)
    gradient = layer.weight.grad.full_tensor()
else:
    model = nn.parallel.DistributedDataParallel(
        torch.compile(layer, backend="aot_eager") if way == "compile" else layer
    )
    if way == "compile":
        model = torch.compile(model, backend="aot_eager")
    step(model)
    if way == "late":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif way == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    elif way == "pickle":
        saved = pickle.dumps(model)
        assert b"mxcomm" not in saved
        layer = (model := pickle.loads(saved)).module
    with model.join(divide_by_initial_world_size=False, enable=way == "join"):
        for _ in range(2 - rank if way == "join" else 1):
            step(model)
    gradient = layer.weight.grad
print("error", ((gradient - plain.weight.grad).norm() / plain.weight.grad.norm()).item())
dist.destroy_process_group()
