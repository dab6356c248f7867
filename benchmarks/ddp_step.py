"""Time a DDP training step that is bound by communication, with each hook in turn.

    mxcomm lab --hosts 2 --rate 1gbit -- python benchmarks/ddp_step.py

It also runs under torchrun. A step is forward, backward and the optimizer. The error is that of the
averaged gradient, against float32's on the same batch.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import mxcomm

BASELINE = "bf16_compress_hook"


def bf16(state: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Is PyTorch's hook under another name: DDP refuses its own in builds without NCCL."""
    return bf16_compress_hook(state, bucket)


def build(args: argparse.Namespace, device: torch.device) -> DistributedDataParallel:
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(args.width, args.width), nn.ReLU()) for _ in range(args.layers)]
    return DistributedDataParallel(nn.Sequential(*layers).to(device), gradient_as_bucket_view=True)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor, targets: Tensor) -> float:
    """Returns the seconds that one step takes on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), targets).backward()
    optimizer.step()
    if batch.is_cuda:
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - start, device=batch.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def gradient(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--codec", default="mx4:16")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=1, help="samples a rank")
    parser.add_argument("--steps", type=int, default=9, help="timed steps of each hook")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

    names = ["float32", BASELINE, args.codec, f"{args.codec} with feedback"]
    models = [build(args, device) for _ in names]
    models[1].register_comm_hook(dist.group.WORLD, bf16)
    mxcomm.ddp.register(models[2], codec=args.codec)
    mxcomm.ddp.register(models[3], codec=args.codec, feedback=mxcomm.ErrorFeedback())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]

    torch.manual_seed(1 + dist.get_rank())
    rounds: list[list[float]] = []
    errors: list[float] = []
    for _ in range(2 + args.steps):  # DDP sets up its buckets in the first two.
        batch, targets = torch.randn(2, args.batch, args.width, device=device)
        rounds.append([step(*pair, batch, targets) for pair in zip(models, optimizers, strict=True)])
        if not errors:  # The weights are the same only in the first step.
            exact = gradient(models[0])
            errors = [((gradient(model) - exact).norm() / exact.norm()).item() for model in models]

    if dist.get_rank() == 0:
        times = dict(zip(names, zip(*rounds[2:], strict=True), strict=True))
        values = sum(p.numel() for p in models[0].parameters())
        print(f"{dist.get_world_size()} ranks, {values:,} parameters, kernel {mxcomm.kernel(device)}")
        print(f"{'hook':24}{'median ms':>10}{'range':>12}{'against bf16':>14}{'error':>8}")
        for (name, seconds), error in zip(times.items(), errors, strict=True):
            median, spread = statistics.median(seconds), f"{min(seconds) * 1e3:.0f}-{max(seconds) * 1e3:.0f}"
            speed = statistics.median(times[BASELINE]) / median
            print(f"{name:24}{median * 1e3:10.1f}{spread:>12}{speed:13.2f}x{error:8.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
