"""Times a pooled forward and backward through peer memory, on GPUs.

    torchrun --nproc-per-node 8 benchmarks/peer_memory.py    # a real job, beside NCCL
    python benchmarks/peer_memory.py --ranks 8 72            # one GPU, beside the memory floor

On one GPU the rank is one of PyTorch's fake group, and receives from each peer what it sends there. So it
does all of its own work, with every signal, and waits for no link. The exit status is 1 if a result is wrong.
"""

import argparse
import collections
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm

BITS = {"mx4:8": 5, "mx4:16": 4.5}


def milliseconds(call: Callable[[], object], repeats: int = 10) -> float:
    """Returns the GPU's time for a call, gaps included: the median of five runs of calls back to back."""
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        torch.cuda._sleep(repeats * 4_000_000)  # The host gets ahead, as it does in a training step.
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return statistics.median(times)


class Step:
    """Each rank has a share of the rows on one side, and of the columns on the other."""

    def __init__(self, values: int, dtype: torch.dtype, width: int) -> None:
        ranks = dist.get_world_size()
        self.batch, self.dims = [values // ranks // width] * ranks, [width] * ranks
        torch.manual_seed(dist.get_rank())
        self.x = torch.randn(sum(self.batch), width, dtype=dtype, device="cuda", requires_grad=True)
        self.grad = torch.randn(self.batch[0], sum(self.dims), dtype=dtype, device="cuda")

    def __call__(self) -> tuple[Tensor, Tensor]:
        y = mxcomm.pooled_all_to_all(self.x, self.batch, self.dims)
        return y.detach(), torch.autograd.grad(y, self.x, self.grad)[0]

    def stock(self) -> Tensor:
        """Is PyTorch's differentiable all-to-all, which neither encodes nor lays columns side by side."""
        y = torch.distributed.nn.functional.all_to_all_single(torch.empty_like(self.x), self.x)
        return torch.autograd.grad(y, self.x, self.grad.view_as(y))[0]

    def mirrored(self) -> tuple[Tensor, Tensor]:
        y, grad = (
            mxcomm.decode(mxcomm.encode(t.detach(), codec), codec, t.shape, t.dtype)
            for t, codec in zip((self.x, self.grad), BITS, strict=True)
        )
        return torch.cat(y.split(self.batch), 1), torch.cat(grad.split(self.dims, 1))


def launches(call: Callable[[], object]) -> str:
    """Lists all that the GPU does in a call, copies included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.name.startswith("mxcomm::"):
            times[event.name[:40]].append(event.time_range.elapsed_us())
    return ", ".join(f"{len(each)} {name} {sum(each):.0f} us" for name, each in times.items())


def host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(100):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def alone(ranks: int, step: Step) -> bool:
    mxcomm.configure(route="peer")
    right = all(map(torch.equal, step(), step.mirrored()))
    x, values = step.x.detach(), step.x.numel()
    copy = milliseconds(partial(torch.empty_like(x).copy_, x))
    floor = copy * sum(1 + bits / 8 / x.itemsize for bits in BITS.values())
    took = milliseconds(step)
    print(
        f"{ranks} ranks, {values} values of {x.dtype}, {'right' if right else 'WRONG'}: {took:.3f} ms, "
        f"{took / floor:.2f} of the floor of {floor:.3f} at {2 * x.nbytes / copy / 1e9:.2f} TB/s"
    )
    forward = partial(mxcomm.pooled_all_to_all, x, step.batch, step.dims)
    ours, stock = host_microseconds(step), host_microseconds(step.stock)
    print(f"  host {ours:.0f} us, forward alone {host_microseconds(forward):.0f}; PyTorch's step {stock:.0f}")
    print(" ", launches(step))
    reduce = partial(mxcomm.all_reduce, x.view(-1)[: 25 << 19].bfloat16(), dist.ReduceOp.AVG)
    print(f"  all_reduce of 25 MiB: host {host_microseconds(reduce):.0f} us; {launches(reduce)}")
    return right


def together(step: Step) -> bool:
    halves = step.x.detach().bfloat16()
    arrived = torch.empty_like(halves)
    times = {"bf16 over NCCL": 2 * milliseconds(lambda: dist.all_to_all_single(arrived, halves), 3)}
    results = {}
    for route, name in ("auto", "MX4 over NCCL"), ("peer", "MX4 through peer memory"):
        mxcomm.configure(route=route)
        results[route], times[name] = step(), milliseconds(step, 3)
    wrong = torch.tensor(
        sum(not torch.equal(a, b) for a, b in zip(results["auto"], step(), strict=True)), device="cuda"
    )
    dist.all_reduce(wrong)
    profile = launches(step)
    if dist.get_rank() == 0:
        for name, took in times.items():
            print(f"{name:24} {took:8.3f} ms, {times['bf16 over NCCL'] / took:5.2f} times as fast as bf16")
        print(f"the two routes' results {'DIFFER' if wrong else 'are equal'}; in peer memory: {profile}")
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 72], help="without torchrun")
    parser.add_argument("--values", type=int, default=1 << 28, help="for each rank")
    parser.add_argument("--width", type=int, default=512, help="each rank's columns")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    shape, right = (args.values, getattr(torch, args.dtype), args.width), True
    mxcomm.configure(sample_every=0)
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            print("ranks share a GPU, so the times show little")
            os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "MXCOMM_DOMAIN": "one GPU"}
        dist.init_process_group("nccl")
        right = together(Step(*shape))
        dist.destroy_process_group()
    else:
        for ranks in args.ranks:
            dist.init_process_group("fake", FakeStore(), rank=ranks // 2, world_size=ranks)
            right &= alone(ranks, Step(*shape))
            dist.destroy_process_group()
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main()
