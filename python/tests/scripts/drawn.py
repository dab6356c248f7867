"""Runs jobs that are drawn at random, and saves what each rank saw: drawn.py JOBS FOLDER DEVICE

It needs four ranks. Job n is the same in every run.
"""

import contextlib
import random
import sys
import types
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, parallel
from torch.utils.checkpoint import checkpoint

WRAPPERS = "ddp", "fsdp2", "fsdp1", "hsdp2", "no_shard", "tensor", "hsdp1", "replicate"
WORDS, WIDTH, STEPS = 211, 136, 3


def draw(number):
    """The wrappers take turns. Choices that PyTorch itself refuses together are left out."""
    pick, job = random.Random(number).choice, types.SimpleNamespace(wrapper=WRAPPERS[number % len(WRAPPERS)])
    flags = (
        "frozen tied unused no_sync as_view original_parameters prefetch evaluates resumes clips keeps_zeros"
    )
    for flag in flags.split():
        setattr(job, flag, pick([False, True]))
    job.precision, job.micro_batches = pick(["float32", "bfloat16", "mixed"]), pick([1, 2, 5])
    job.recomputes, job.reshards = pick([None, "reentrant", "hooks"]), pick([True, False, 2])
    job.bucket_cap_mb, job.optimizer = pick([0.1, 25]), pick(["SGD", "AdamW"])
    job.original_parameters |= job.frozen
    if job.wrapper in ("ddp", "replicate") and job.recomputes == "reentrant":
        job.unused = False
    if job.wrapper != "fsdp2" and job.reshards == 2:
        job.reshards = True
    return job


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 322), nn.Linear(322, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks, self.recomputes = nn.ModuleList([Block(), Block()]), job.recomputes
        self.blocks[0].up.requires_grad_(not job.frozen)
        if job.tied:
            self.embed.weight = self.head.weight
        if job.unused:
            self.spare = nn.Linear(WIDTH, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            recomputes = self.recomputes and self.training
            x = checkpoint(block, x, use_reentrant=self.recomputes == "reentrant") if recomputes else block(x)
        return self.head(x)


def wrap_in_fsdp1(model, job):
    name = {"hsdp1": "HYBRID_SHARD", "no_shard": "NO_SHARD"}.get(job.wrapper)
    return fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[name or ("FULL_SHARD" if job.reshards else "SHARD_GRAD_OP")],
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if job.precision == "mixed" else None,
        device_id=device,
        forward_prefetch=job.prefetch,
        use_orig_params=job.original_parameters,
        device_mesh=square if job.wrapper == "hsdp1" else None,
    )


def wrap_in_fsdp2(model, job):
    mesh = {"fsdp2": line, "hsdp2": square, "tensor": square["outer"]}[job.wrapper]
    if job.wrapper == "tensor":
        plan = {"blocks.*.up": parallel.ColwiseParallel(), "blocks.*.down": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, square["inner"], plan)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if job.precision == "mixed" else None)
    for module in *model.blocks, model:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=job.reshards)
    if job.prefetch:
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    return model


def build(job, seed):
    torch.manual_seed(seed)
    model = Model(job).to(device, torch.bfloat16 if job.precision == "bfloat16" else torch.float32)
    if job.wrapper in ("ddp", "replicate"):
        wrap = replicate if job.wrapper == "replicate" else nn.parallel.DistributedDataParallel
        options = {"bucket_cap_mb": job.bucket_cap_mb, "gradient_as_bucket_view": job.as_view}
        model = wrap(model, find_unused_parameters=job.unused, **options)
    else:
        model = (wrap_in_fsdp1 if job.wrapper in ("fsdp1", "hsdp1", "no_shard") else wrap_in_fsdp2)(
            model, job
        )
    # The rate is so low that a compressed run's later gradients can still be compared with stock's.
    return model, getattr(torch.optim, job.optimizer)(model.parameters(), lr=2e-5, foreach=False)


def syncing(model, syncs):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(syncs)
    return contextlib.nullcontext() if syncs or not hasattr(model, "no_sync") else model.no_sync()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def resume(job, model, optimizer, place):
    dcp.save(dict(zip("mo", states.get_state_dict(model, optimizer), strict=True)), checkpoint_id=place)
    model, optimizer = build(job, seed=1)
    saved = dict(zip("mo", states.get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=place, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    states.set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    return model, optimizer


def run(number):
    job = draw(number)
    model, optimizer = build(job, seed=0)
    data = torch.Generator().manual_seed(dist.get_rank() // (2 if job.wrapper == "tensor" else 1))
    seen = {"job": vars(job), "outputs": [], "gradients": [], "norms": []}
    for step in range(STEPS):
        if job.evaluates and step:
            with torch.no_grad():
                seen["outputs"].append(local(model.eval()(torch.arange(WORDS, device=device))))
            model.train()
        for part in range(job.micro_batches):
            tokens = torch.randint(WORDS, (2, 128), generator=data).to(device)
            with syncing(model, not job.no_sync or part == job.micro_batches - 1):
                logits = model(tokens[0])
                nn.functional.cross_entropy(logits.float(), tokens[1]).backward()
            seen["outputs"].append(local(logits))
        trained = {name: p for name, p in model.named_parameters() if p.grad is not None}
        seen["gradients"].append({name: local(p.grad) for name, p in trained.items()})
        if job.clips and hasattr(model, "clip_grad_norm_"):
            seen["norms"].append(local(model.clip_grad_norm_(0.1)))
        elif job.clips and job.wrapper != "tensor":  # There the parameters lie on two meshes.
            seen["norms"].append(local(nn.utils.clip_grad_norm_(trained.values(), 0.1)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=not job.keeps_zeros)
        if job.resumes and step == 1:
            model, optimizer = resume(job, model, optimizer, f"{folder}/checkpoint {number}")
    whole = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    return seen | {"weights": {name: local(weight) for name, weight in whole.items()}}


warnings.simplefilter("ignore")
jobs, folder, device = int(sys.argv[1]), sys.argv[2], torch.device(sys.argv[3])
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
line = init_device_mesh(device.type, (4,))
square = init_device_mesh(device.type, (2, 2), mesh_dim_names=("outer", "inner"))
for number in range(jobs):
    print("job", number, draw(number), flush=True)
    torch.save(run(number), f"{folder}/{number} of rank {dist.get_rank()}")
dist.destroy_process_group()
