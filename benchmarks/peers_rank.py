"""One rank of peers.py: times the PyTorch paths and prints the results as JSON."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import mxcomm
from mxcomm._native.codec import Coder
from mxcomm._native.library import library

# Takes the embeddings and the output's gradient; returns the output and the embeddings' gradient.
Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Exchange = Callable[[Tensor, Tensor], object]


def receives_first(recv: Tensor, send: Tensor) -> None:
    """all_to_all_single from sends and receives.

    gloo's own posts the send first. Its request for the peer's data then waits behind its own data, and
    the two directions of a slow link take turns.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    inbox, outbox = recv.view(world, -1), send.view(world, -1)
    peers = [peer for peer in range(world) if peer != rank]
    works = [dist.irecv(inbox[peer], peer) for peer in peers]
    works += [dist.isend(outbox[peer], peer) for peer in peers]
    inbox[rank] = outbox[rank]
    for work in works:
        assert work is not None
        work.wait()


def gloo(exchange: Exchange, dtype: torch.dtype, rows: int, cols: int) -> Step:
    """The pooled exchange by hand, with kept buffers, and casts fused into the layout passes."""
    world = dist.get_world_size()
    send, recv = (torch.empty(world, rows, cols, dtype=dtype) for _ in range(2))
    output, gradient = torch.empty(rows, world, cols), torch.empty(world, rows, cols)
    cast = dtype != torch.float32

    def step(embeddings: Tensor, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        pieces = embeddings.view(world, rows, cols)
        exchange(recv, send.copy_(pieces) if cast else pieces)
        output.copy_(recv.transpose(0, 1))
        send.copy_(output_gradient.view(rows, world, cols).transpose(0, 1))
        exchange(recv if cast else gradient, send)
        if cast:
            gradient.copy_(recv)
        return output.view(rows, -1), gradient.view(-1, cols)

    return step


def through_autograd(forward: Callable[[Tensor], Tensor]) -> Step:
    def step(embeddings: Tensor, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        leaf = embeddings.detach().requires_grad_()
        output = forward(leaf)
        (gradient,) = torch.autograd.grad(output, leaf, output_gradient)
        return output.detach(), gradient

    return step


def ours(rows: int, cols: int) -> Step:
    world = dist.get_world_size()
    return through_autograd(lambda x: mxcomm.pooled_all_to_all(x, [rows] * world, [cols] * world))


def kernels(rows: int, cols: int) -> Step:
    """The step's encodes and decodes alone, each in one call, with kept buffers."""
    world, lib = dist.get_world_size(), library()

    def round_trip(codec: str, *shape: int) -> Callable[[Tensor], Tensor]:
        coder, result = Coder(codec, shape, torch.float32, torch.device("cpu")), torch.zeros(shape)
        data = coder.encode(result, 0, 0)

        def run(values: Tensor) -> Tensor:
            coder._call(lib.mxcomm_encode, values.data_ptr(), data.data_ptr(), 0, 0)
            return coder.decode(data, 0, result)

        return run

    forward, backward = round_trip("mx4:8", rows, world * cols), round_trip("mx4:16", world * rows, cols)
    return lambda embeddings, gradient: (forward(gradient), backward(embeddings))


def torchrec(rows: int, cols: int) -> Step:
    from torchrec.distributed import comm_ops
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs

    world = dist.get_world_size()
    codecs = get_qcomm_codecs(
        QCommsConfig(CommType.MX4, CommType.MX4, mx4_quantize_dim=8, mx4_quantize_dim_bwd=16)
    )
    comm_ops.set_gradient_division(False)
    return through_autograd(
        lambda x: comm_ops.alltoall_pooled(x, [rows] * world, [cols] * world, codecs=codecs).wait()
    )


PATHS: dict[str, Callable[[int, int], Step]] = {
    "gloo-float32": partial(gloo, dist.all_to_all_single, torch.float32),
    "gloo-bf16": partial(gloo, dist.all_to_all_single, torch.bfloat16),
    "gloo-tuned-float32": partial(gloo, receives_first, torch.float32),
    "gloo-tuned-bf16": partial(gloo, receives_first, torch.bfloat16),
    "torchrec-mx4": torchrec,
    "kernels": kernels,
    "mxcomm-pytorch": ours,
}


def interface_bytes() -> int:
    """What this host has sent on the lab's interface."""
    row = Path("/proc/net/dev").read_text().partition(os.environ["GLOO_SOCKET_IFNAME"] + ":")[2]
    return int(row.split()[8])


def reported_bytes() -> int:
    return sum(stats.encoded_bytes for stats in mxcomm.stats().values())


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def time_step(step: Step, matrix: Tensor, steps: int) -> dict[str, float]:
    """Forward sends the rank's columns of the matrix and must return its rows; backward is the reverse."""
    rank, world = dist.get_rank(), dist.get_world_size()
    embeddings, rows = matrix.chunk(world, 1)[rank].contiguous(), matrix.chunk(world)[rank]
    results: list[Tensor] = []

    def run() -> None:
        results.clear()
        results.extend(step(embeddings, rows))

    # The warm-up has other values, so that what it leaves in a buffer cannot pass for a result.
    step(-embeddings, -rows)
    dist.barrier()
    sent, reported = interface_bytes(), reported_bytes()
    seconds = median_seconds(run, steps)
    dist.barrier()
    return {
        "seconds": seconds,
        "interface_bytes": (interface_bytes() - sent) / steps,
        "reported_bytes": (reported_bytes() - reported) / steps,
        "error": max(error(results[0], rows), error(results[1], embeddings)),
    }


def time_small(exchange: Exchange) -> dict[str, float]:
    """An all-to-all of 4 KiB a rank."""
    rank, world = dist.get_rank(), dist.get_world_size()
    everyone = torch.randn(world, world, 1024 // world)
    send, recv = everyone[rank].flatten(), torch.empty(1024)
    median_seconds(lambda: exchange(recv, send), 100)
    recv.zero_()
    seconds = median_seconds(lambda: exchange(recv, send), 1000)
    return {"seconds": seconds, "error": error(recv, everyone[:, rank].flatten())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, required=True, help="of the output, on each rank")
    parser.add_argument("--cols", type=int, required=True, help="of the embeddings, on each rank")
    parser.add_argument("--steps", type=json.loads, required=True, help="a JSON object: steps of each path")
    parser.add_argument("--small", action="store_true", help="also time an exchange of 4 KiB")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    world = dist.get_world_size()
    torch.manual_seed(0)
    matrix = torch.randn(world * args.rows, world * args.cols)
    steps = {name: time_step(PATHS[name](args.rows, args.cols), matrix, n) for name, n in args.steps.items()}
    small = {}
    if args.small:
        small["gloo-float32"] = time_small(dist.all_to_all_single)
        small["gloo-tuned-float32"] = time_small(receives_first)
        small["mxcomm-pytorch"] = time_small(partial(mxcomm.all_to_all_single, codec="mx4:8"))
    print(json.dumps({"step": steps, "small": small}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
