"""Trains with steps whose time the test dictates: paced.py KIND DEVICE STEPS SECONDS [FEATURE...]

SECONDS is JSON: how much longer a step takes if it compresses each target. A clock that ticks by those
replaces the one with which mxcomm times steps on the host, so a verdict does not depend on the machine.
"""

import contextlib
import hashlib
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.join import Join

import mxcomm
from mxcomm._job import steps as clock

kind, device, steps, costs, features = *sys.argv[1:3], int(sys.argv[3]), json.loads(sys.argv[4]), sys.argv[5:]
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, now, compressed = dist.get_rank(), 0.0, []
if costs:
    clock.now = lambda _: now

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = dist.init_device_mesh(torch.device(device).type, (dist.get_world_size(),))
    for module in model[0], model:
        fsdp.fully_shard(module, mesh=mesh)
parameters = list(model.parameters())
parts = [parameters[:2], parameters[2:]] if "optimizers" in features else [parameters]
optimizers = [torch.optim.SGD(part, 0.01) for part in parts]
draws = torch.Generator(device).manual_seed(rank)


def loss():
    return model(torch.randn(8, 256, generator=draws, device=device)).square().mean()


def step(index):
    global now
    if "pauses" in features and index % 7 == 5:
        with torch.no_grad():
            for _ in range(9):
                loss()
        now += 100
    if "late" in features and rank == index % 2:
        time.sleep(0.02)
    mxcomm.stats(reset=True) if costs else None
    for _ in range(3 if "accumulates" in features else 1):
        loss().backward()
    if costs:
        compressed.append(sorted({name.split(".")[0] for name in mxcomm.stats()}))
        now += 1 + costs.get("noise", 0) * (index * 7 % 5) + sum(costs[each] for each in compressed[-1])
    for optimizer in optimizers * (2 if "sub-groups" in features else 1):
        optimizer.step()
    model.zero_grad()


def fail(*_):
    raise AssertionError("the host waited for the GPU")


with Join([model]) if "joins" in features else contextlib.nullcontext():
    for index in range(8 if "joins" in features and rank == 1 else steps):
        if "never waits" in features and index == steps // 2:
            waits = torch.cuda.Event.synchronize, torch.cuda.Stream.synchronize
            torch.cuda.Event.synchronize = torch.cuda.Stream.synchronize = fail
            torch.cuda.set_sync_debug_mode("error")
        step(index)
if "never waits" in features:
    torch.cuda.Event.synchronize, torch.cuda.Stream.synchronize = waits
    torch.cuda.set_sync_debug_mode("default")
whole = torch.cat([(p if kind == "ddp" else p.full_tensor()).detach().flatten() for p in parameters]).cpu()
print("found:", json.dumps([compressed, hashlib.sha256(whole.numpy().tobytes()).hexdigest()]), flush=True)
dist.destroy_process_group()
