"""Trains a small byte model in plain PyTorch, with one kind of parallelism.

    torchrun --standalone --nproc-per-node 2 examples/parallel.py fsdp2

It stands for a script that nobody will edit. The hybrid kinds need four ranks.
"""

import argparse
import hashlib
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp, pipelining
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

KINDS = ["ddp", "replicate", "fsdp1", "fsdp2", "hsdp1", "hsdp2", "tensor", "sequence", "pipeline"]
TEXT = torch.tensor(bytearray(Path(argparse.__file__).read_bytes()))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def build(width: int, depth: int) -> nn.Sequential:
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embedding", nn.Embedding(256, width))
    for index in range(depth):
        model.add_module(f"block{index}", Block(width))
    model.add_module("head", nn.Linear(width, 256))
    model.add_module("softmax", nn.LogSoftmax(-1))
    return model


def next_byte_loss(scores: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.nll_loss(scores.float().flatten(0, 1), targets.flatten())


def distribute(model: nn.Sequential, kind: str, device: torch.device) -> nn.Module:
    ranks, blocks = dist.get_world_size(), [module for module in model if isinstance(module, Block)]
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "replicate":
        return replicate(model)
    if kind in ("tensor", "sequence"):
        mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("tp",))
        between = Shard(1) if kind == "sequence" else Replicate()
        plan = {
            "block*.up": parallel.ColwiseParallel(input_layouts=between),
            "block*.down": parallel.RowwiseParallel(output_layouts=between),
        }
        if kind == "sequence":
            plan["embedding"] = parallel.PrepareModuleOutput(
                output_layouts=Replicate(), desired_output_layouts=between
            )
            plan["block*.norm"] = parallel.SequenceParallel(use_local_output=True)
            plan["head"] = parallel.ColwiseParallel(input_layouts=between, output_layouts=Replicate())
        return parallel.parallelize_module(model, mesh, plan)
    hybrid = kind.startswith("hsdp")
    shape, names = ((2, ranks // 2), ("replicas", "shards")) if hybrid else ((ranks,), ("shards",))
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    if kind.endswith("1"):
        strategy = fsdp.ShardingStrategy.HYBRID_SHARD if hybrid else fsdp.ShardingStrategy.FULL_SHARD
        policy = ModuleWrapPolicy([Block])
        return fsdp.FullyShardedDataParallel(
            model, None, strategy, auto_wrap_policy=policy, device_id=device, device_mesh=mesh
        )
    for module in *blocks, model:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def pipeline(
    model: nn.Sequential, device: torch.device
) -> tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("pp",))
    part = model[len(model) * rank // ranks : len(model) * (rank + 1) // ranks]
    stage = pipelining.PipelineStage(part, rank, ranks, device, group=mesh.get_group())
    schedule = pipelining.Schedule1F1B(stage, 4, next_byte_loss)

    def backward(inputs: Tensor, targets: Tensor) -> Tensor:
        losses: list[Tensor] = []
        schedule.step(*[inputs] * stage.is_first, target=targets if stage.is_last else None, losses=losses)
        return torch.stack(losses).mean() * ranks if losses else torch.zeros((), device=device)

    return part, backward


def train(args: argparse.Namespace, device: torch.device) -> None:
    model: nn.Module = build(args.width, args.depth).to(device, getattr(torch, args.dtype))

    def backward(inputs: Tensor, targets: Tensor) -> Tensor:
        (loss := next_byte_loss(model(inputs), targets)).backward()
        return loss

    if args.kind == "pipeline":
        model, backward = pipeline(model, device)
    else:
        model = distribute(model, args.kind, device)
    optimizer = torch.optim.SGD(model.parameters(), 12 / args.width, foreach=False)
    shares_batch = args.kind in ("tensor", "sequence", "pipeline")
    draws = torch.Generator().manual_seed(0 if shares_batch else dist.get_rank())
    losses, times = [], []
    for _ in range(args.steps):
        began = time.perf_counter()
        at = torch.randint(len(TEXT) - 1, (4, args.tokens // 4), generator=draws)
        loss = backward(TEXT[at].to(device), TEXT[at + 1].to(device)).detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        losses.append(loss.item() / dist.get_world_size())
        times.append(time.perf_counter() - began)
    digest = hashlib.sha256(repr(losses).encode())
    for parameter in model.parameters():
        values = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        digest.update(values.detach().float().cpu().numpy().tobytes())
    if dist.get_rank() == 0:
        step, state = 1e3 * statistics.median(times[len(times) // 4 :]), digest.hexdigest()[:16]
        print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, {step:.2f} ms a step, digest {state}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    for name, default in ("width", 256), ("depth", 4), ("tokens", 512), ("steps", 20):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
