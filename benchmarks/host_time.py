"""Times what calls and an unchanged FSDP2 job cost the host, on real NCCL, beside PyTorch in the same run.

    python benchmarks/host_time.py [calls] [job]

It starts four ranks, which state that they are two domains. With fewer than four GPUs they share one, and
their bytes travel over loopback: the host's time to enqueue is then as on a cluster, and nothing else is.
The exit status is 1 if a result is wrong.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxcomm

RANKS, VALUES = 4, 256 << 10
UNITS, WIDTH = 4, 256
JOBS = {"stock": None, "observed": {"observe": True}, "compressed": {"compress": {"weights": "int8:128"}}}


def start(rank: int, folder: str) -> None:
    os.environ |= {"RANK": str(rank), "MXCOMM_DOMAIN": f"host {rank // 2}", "NCCL_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() < RANKS:  # NCCL accepts that if it takes the ranks for different hosts.
        os.environ |= {"NCCL_HOSTID": f"rank {rank}", "NCCL_IB_DISABLE": "1"}
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    dist.init_process_group("nccl", f"file://{folder}/store", world_size=RANKS, rank=rank)


def host_seconds(call: Callable[[], object], repeats: int) -> list[float]:
    """Times calls that only enqueue. The queue is emptied first, since a full one would make them wait."""
    torch.cuda.synchronize()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times


def error(got: Tensor, exact: Tensor) -> float:
    return ((got.float() - exact.float()).norm() / exact.float().norm()).item()


def time_calls(rank: int, folder: str) -> dict[str, tuple[list[float], float]]:
    """Returns for each call the microseconds of PyTorch's and of ours with each check, and our error."""
    start(rank, folder)
    torch.manual_seed(rank)
    values, mean = torch.randn(VALUES, dtype=torch.bfloat16, device="cuda"), {"op": dist.ReduceOp.AVG}
    whole, shard, found = values.clone(), values[: VALUES // RANKS].clone(), {}
    for name, tensors, options in [
        ("all_reduce", [whole], mean),
        ("all_gather_into_tensor", [whole, values[: len(shard)]], {}),
        ("reduce_scatter_tensor", [shard, values], mean),
        ("all_to_all_single", [whole, values], {}),
    ]:
        stock, ours = (partial(getattr(package, name), *tensors, **options) for package in (dist, mxcomm))
        results = []
        for call in stock, ours:
            whole.copy_(values)
            call()
            results.append(tensors[0].clone())
        times: list[list[float]] = [[], [], []]
        for _ in range(5):
            for each, call, check in zip(
                times, (stock, ours, ours), ("first", "first", "always"), strict=True
            ):
                mxcomm.configure(check=check)
                each += host_seconds(call, 15)[3:]
        found[name] = [statistics.median(each) * 1e6 for each in times], error(results[1], results[0])
    dist.destroy_process_group()
    return found


def time_job(rank: int, folder: str, options: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the seconds of the steps, their NCCL kernels, and a gradient."""
    start(rank, folder)
    if options is not None:
        mxcomm.install(**options)
    torch.manual_seed(0)

    def half() -> list[nn.Module]:
        return [nn.RMSNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)), nn.Tanh()]

    model = nn.Sequential(*(nn.Sequential(*half(), *half()) for _ in range(UNITS))).cuda()
    for module in *model, model:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    inputs = torch.randn(RANKS, 64, WIDTH, device="cuda")[rank]

    def step() -> None:
        model.zero_grad()
        model(inputs).float().square().mean().backward()

    times = [seconds for _ in range(40) for seconds in host_seconds(step, 1)][10:]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = sum(event.name.startswith("ncclDevKernel") for event in on_gpu)
    gradient = model[0][1].weight.grad.to_local().cpu().numpy()
    dist.destroy_process_group()
    return {"times": times, "kernels": kernels, "gradient": gradient}


def on_all_ranks(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    # A process is installed for good, so each run has new ones.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as pools:
        ranks = [pools.enter_context(ProcessPoolExecutor(1, context)) for _ in range(RANKS)]
        runs = [pool.submit(function, rank, folder, *arguments) for rank, pool in enumerate(ranks)]
        return [run.result() for run in runs]


def report_calls() -> bool:
    ranks = on_all_ranks(time_calls)
    print(f"{'host us, 512 KiB of bfloat16':30} PyTorch   check='first'  check='always'  error")
    for name in ranks[0]:
        stock, first, always = (statistics.median(rank[name][0][i] for rank in ranks) for i in range(3))
        ours = "".join(f"{took:8.0f} ({took / stock:4.1f}) " for took in (first, always))
        print(f"{name:30} {stock:7.0f} {ours} {max(rank[name][1] for rank in ranks):.3f}")
    return all(0 < rank[name][1] < 0.2 for rank in ranks for name in rank)


def report_job(runs: int) -> bool:
    """The three kinds of job take turns, since the machine's speed drifts."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in JOBS}
    for _ in range(runs):
        for name, options in JOBS.items():
            results[name] += on_all_ranks(time_job, options)
    medians = {
        name: statistics.median(t for rank in ranks for t in rank["times"]) for name, ranks in results.items()
    }
    errors = {}
    print(f"{'an FSDP2 unit and step':24} host us  over stock  NCCL kernels  gradient's error")
    for name, ranks in results.items():
        errors[name] = error(*(torch.from_numpy(each[0]["gradient"]) for each in (ranks, results["stock"])))
        took, ratio = medians[name] / UNITS * 1e6, medians[name] / medians["stock"]
        print(f"{name:24} {took:7.0f} {ratio:11.2f} {ranks[0]['kernels'] / UNITS:13.1f} {errors[name]:17.3f}")
    return errors["observed"] == 0 < errors["compressed"] < 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="calls | job")
    parser.add_argument("--runs", type=int, default=3, help="of each kind of job")
    args = parser.parse_args()
    parts = {"calls": report_calls, "job": partial(report_job, args.runs)}
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {RANKS} ranks in two domains")
    sys.exit(0 if all([parts[name]() for name in args.parts or parts]) else 1)


if __name__ == "__main__":
    main()
