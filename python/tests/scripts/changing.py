"""Changes a model's weights in every way that a script can, and prints digests: changing.py FOLDER DEVICE

It needs four ranks.
"""

import copy
import hashlib
import json
import sys
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

WIDTH, STEPS = 258, 8


class Block(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        if packed:  # Any bits, in another type than its neighbours', so that FSDP2 gathers bytes.
            codes = torch.randint(256, (WIDTH, 64), dtype=torch.uint8).view(torch.float16)
            self.codes = nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        if hasattr(self, "codes"):
            note(self.codes)
        return x + self.linear(x).tanh()


def build(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block(kind == "packed") for _ in range(3))).to(device)
    if kind.startswith("zero"):
        options = {"parameters_as_bucket_view": kind == "zero in buckets", "lr": 1e-4}
        return model, ZeroRedundancyOptimizer(model.bfloat16().parameters(), torch.optim.AdamW, **options)
    if kind == "fsdp1":
        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "device_id": device}
        model = fsdp.FullyShardedDataParallel(
            model, mixed_precision=fsdp.MixedPrecision(torch.bfloat16), **options
        )
    else:
        policy = fsdp.MixedPrecisionPolicy(None if kind == "packed" else torch.bfloat16)
        for module in *model, model:
            fsdp.fully_shard(module, mesh=square if kind == "hsdp2" else line, mp_policy=policy)
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def note(*tensors):
    for tensor in tensors:
        digest.update(
            local(tensor.detach()).cpu().contiguous().view(-1).view(torch.uint8).clone().numpy().tobytes()
        )


def run(kind):
    model, optimizer = build(kind, seed=0)
    data = torch.Generator().manual_seed(dist.get_rank())
    dtype = torch.bfloat16 if kind.startswith("zero") else torch.float32
    for step in range(STEPS):
        if step == 2 and kind == "fsdp2" and dist.get_rank() == 1:
            time.sleep(2)
        loss = model(torch.randn(8, WIDTH, generator=data).to(device, dtype)).float().square().mean()
        loss.backward()
        if step != 3:  # as after an overflow
            optimizer.step()
        optimizer.zero_grad()
        note(loss, *model.parameters())
        if step == 1:
            early = copy.deepcopy(model.state_dict())
        elif step == 4:
            local(next(p for p in model.parameters() if p.requires_grad).data).mul_(-0.5)
        elif step == 5:
            model.load_state_dict(early)
        elif step == 6:
            dcp.save(states.get_model_state_dict(model), checkpoint_id=f"{folder}/{kind}")
            model, optimizer = build(kind, seed=1)
            dcp.load(saved := states.get_model_state_dict(model), checkpoint_id=f"{folder}/{kind}")
            states.set_model_state_dict(model, saved)
    note(*states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True)).values())


def publish():
    """A trainer keeps sending its weights to the others."""
    torch.manual_seed(0)
    masters = [0.028 * torch.randn(WIDTH, WIDTH) for _ in range(2)]
    for _ in range(STEPS):
        for master in masters:
            weights = master.add_(2.5e-7 * torch.randn_like(master)).to(device, torch.bfloat16)
            dist.broadcast(weights if dist.get_rank() == 3 else weights.zero_(), 3)
            note(weights)


warnings.simplefilter("ignore")
folder, device, digests = sys.argv[1], torch.device(sys.argv[2]), {}
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
line = init_device_mesh(device.type, (4,))
square = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicas", "shards"))
for kind in "fsdp2", "packed", "hsdp2", "fsdp1", "zero", "zero in buckets", "publish":
    digest = hashlib.sha256()
    publish() if kind == "publish" else run(kind)
    digests[kind] = digest.hexdigest()
print("digests:", json.dumps(digests))
dist.destroy_process_group()
