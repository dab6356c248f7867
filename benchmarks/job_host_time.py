"""Time what an unchanged FSDP2 job costs the host, as one rank of PyTorch's fake group.

    python benchmarks/job_host_time.py [--device cpu]

The model is so small that the GPU waits for the host. A unit is gathered twice and reduced once in each step.
Nothing travels, so there is no result to check.
"""

import argparse
import concurrent.futures
import multiprocessing
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm

UNITS, WIDTH = 8, 256


def microseconds(mode: str, ranks: int, device: str) -> float:
    if mode != "stock":
        mxcomm.install(observe=mode == "observed")
    dist.init_process_group("fake", rank=1, world_size=ranks, store=FakeStore())
    mesh = init_device_mesh(device, (ranks,))

    def half() -> list[nn.Module]:
        return [
            nn.RMSNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH, bias=False),
            nn.Linear(WIDTH, WIDTH, bias=False),
            nn.Tanh(),
        ]

    model = nn.Sequential(*(nn.Sequential(*half(), *half()) for _ in range(UNITS))).to(device)
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    inputs, times = torch.randn(2, WIDTH, device=device), []
    for _ in range(30):
        began = time.perf_counter()
        model(inputs).sum().backward()
        times.append(time.perf_counter() - began)
    return min(times) / UNITS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 72])
    args = parser.parse_args()
    for ranks in args.ranks:
        for mode in "stock", "observed", "compressed":
            # A process is installed for good.
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                took = pool.submit(microseconds, mode, ranks, args.device).result()
            print(f"{ranks:4} ranks  {mode:11}{took:7.0f} us a unit and step", flush=True)


if __name__ == "__main__":
    main()
