"""Count what leaves each host in a reduction, beside gloo's own all-reduce in bfloat16 and float32.

    mxcomm lab --hosts 2 --ranks-per-host 4 -- python benchmarks/reduction_bytes.py

The bytes are the most that any host's interfaces sent. The ideal is one encoded term from each host, and for
an all-reduce one encoded sum back. The error is against the exact result, on Gaussian values.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import mxcomm


def sent() -> int:
    dist.barrier()
    rows = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    dist.barrier()
    return sum(int(row[9]) for row in rows if row[0] != "lo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--codec", default="mx4:16")
    parser.add_argument("--values", type=int, default=1 << 23, help="a multiple of the ranks")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    hosts = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    own = torch.randn(args.values, generator=torch.Generator().manual_seed(rank)).bfloat16()
    dist.all_reduce(total := own.float())
    shard = total.chunk(ranks)[rank]
    half = (hosts - 1) / hosts * mxcomm.encode(own, args.codec).numel()

    def measure(
        name: str, ideal: float, call: Callable[[Tensor], object], out: Tensor, exact: Tensor
    ) -> None:
        call(out.clone())  # The first call finds the domains.
        before = sent()
        call(out)
        figures = torch.tensor([sent() - before, (out - exact).norm() / exact.norm()], dtype=torch.float64)
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        most, error = figures.tolist()
        if rank == 0:
            print(f"{name:28}{most / 1e6:8.2f} MB{most / ideal:8.3f} of ideal{error:8.4f} error")

    def all_reduce(x: Tensor) -> None:
        mxcomm.all_reduce(x, codec=args.codec)

    def reduce_scatter(x: Tensor) -> None:
        mxcomm.reduce_scatter_tensor(x, own, codec=args.codec)

    def all_gather(x: Tensor) -> None:
        mxcomm.all_gather_into_tensor(x, shard.bfloat16(), codec=args.codec)

    measure("gloo all-reduce, float32", 2 * half, dist.all_reduce, own.float(), total)
    measure("gloo all-reduce, bfloat16", 2 * half, dist.all_reduce, own.clone(), total)
    measure("all-reduce", 2 * half, all_reduce, own.clone(), total)
    measure("reduce-scatter", half, reduce_scatter, shard.bfloat16(), shard)
    measure("all-gather", half, all_gather, own.clone(), total)
    mxcomm.configure(domain="flat")
    measure("all-reduce, flat", 2 * half, all_reduce, own.clone(), total)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
