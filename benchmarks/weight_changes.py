"""Measures the codec delta on a GPU: its bits, its rates, and a Llama's FSDP2 step.

    python benchmarks/weight_changes.py [bits] [rates] [nccl] [levels] [overlap] [compute]

bits      what one AdamW step of train_gpt.py's model costs, after 1,200 steps on the source of PyTorch
rates     whole calls on the fake group, beside a pinned copy
nccl      llama_job.py on ranks that share the GPU, and send their bytes over loopback
levels    the same on two hosts of two ranks
overlap   a profile of two such ranks, with layers so wide that the GPU has work queued
compute   llama_job.py on the fake group, with layers so wide that the GPU's own work bounds the step

The exit status is 1 if a result is wrong.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm
import train_gpt
from mxcomm._core.group import member
from mxcomm._core.kind import Collective
from mxcomm._native.plan import ALL_GATHER, BROADCAST
from mxcomm._ops import changes

JOB = Path(__file__).with_name("llama_job.py")


@contextlib.contextmanager
def fake_group(ranks: int) -> Iterator[None]:
    """Under delta, each of its peers seems to send what this rank does."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    yield
    dist.destroy_process_group()


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


def bits_of_change(before: Tensor, after: Tensor) -> float:
    gathered = before.new_empty(2, len(before))
    call = changes.call_for(member(None), Collective("gather", ALL_GATHER, "delta"), gathered, before)
    for values in before, after:
        mxcomm.stats(reset=True)
        call(gathered, values, False, key=1)
        assert same_bits(gathered[1], values)
    return 8 * mxcomm.stats()["gather"].encoded_bytes / len(before)


def report_bits() -> None:
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"))
    windows = train_gpt.shuffled_windows(b"".join(path.read_bytes() for path in paths)).cuda()
    batches = iter(windows.split(train_gpt.HOSTS * train_gpt.BATCH))
    torch.manual_seed(0)
    gpt = train_gpt.GPTS["11M"]
    weights = gpt.initial().cuda().requires_grad_()
    optimizer = torch.optim.AdamW([weights], betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def step(rate: float) -> float:
        optimizer.param_groups[0]["lr"] = rate
        loss = train_gpt.host_losses(gpt, weights.expand(train_gpt.HOSTS, -1), next(batches)).mean()
        (weights.grad,) = torch.autograd.grad(loss, weights)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.item()

    losses = [step(train_gpt.learning_rate(gpt, index, 1500)) for index in range(1200)]
    print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}; root mean square {weights.square().mean().sqrt():.3f}")
    print("rate      changed  bits a weight: bfloat16  float16  float32")
    with fake_group(2):
        for rate in 6e-4, 3e-4, 1e-4, 2e-5, 3e-6, 1e-6, 0:
            before = weights.detach().clone()
            step(rate)
            types = torch.bfloat16, torch.float16, torch.float32
            bits = (f"{bits_of_change(before.to(t), weights.detach().to(t)):9.3f}" for t in types)
            changed = (before.bfloat16() != weights.bfloat16()).float().mean()
            print(f"{rate:<9g}{changed:8.3f}{'':16}{''.join(bits)}")
        noise = torch.randint(256, (2, 2 * len(weights)), dtype=torch.uint8, device="cuda").view(
            torch.bfloat16
        )
        print(f"random bits{'':22}{bits_of_change(*noise):9.3f}")


def seconds_of(call: Callable[[int], object]) -> float:
    times = []
    for turn in range(9):
        torch.cuda.synchronize()
        began = time.perf_counter()
        call(turn)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def report_rates(values: int = 1 << 29, ranks: int = 16) -> None:
    """A broadcast's root only encodes. A gather decodes all shards but one."""
    masters = 0.028 * torch.randn(values, device="cuda")
    steps = [masters.bfloat16(), masters.add_(torch.randn_like(masters), alpha=2.5e-5).bfloat16()]
    pinned, gathered = torch.empty(values, dtype=torch.bfloat16, pin_memory=True), torch.empty_like(steps[0])
    size, shards = gathered.nbytes / 1e9, [step[: values // ranks] for step in steps]
    copy = size / seconds_of(lambda _: gathered.copy_(pinned, non_blocking=True))
    back, side = torch.empty_like(pinned, pin_memory=True), torch.cuda.Stream()

    def both_ways(_: int) -> None:
        gathered.copy_(pinned, non_blocking=True)
        with torch.cuda.stream(side):
            back.copy_(steps[0], non_blocking=True)

    duplex = size / seconds_of(both_ways)
    print(f"a pinned copy: {copy:.1f} GB/s to the GPU, and {duplex:.1f} each way at once")
    print("bases  weights    encode GB/s (of a copy)  decode")
    for place in "cpu", "cuda":
        mxcomm.configure(cache_device=place)
        with fake_group(ranks):
            root = changes.call_for(
                member(None), Collective("root", BROADCAST, "delta"), steps[0], steps[0], 0
            )
            gather = changes.call_for(
                member(None), Collective("gather", ALL_GATHER, "delta"), gathered, shards[0]
            )
            for name, period in ("changed", 2), ("unchanged", 1):
                calls = (
                    lambda turn, n=period, call=root: call(steps[turn % n], steps[turn % n], False, key=1),
                    lambda turn, n=period, call=gather: call(gathered, shards[turn % n], False, key=2),
                )
                rates = [size / seconds_of(call) for call in calls]
                assert same_bits(gathered, shards[0].repeat(ranks))
                print(f"{place:7}{name:11}", *(f"{rate:11.1f} ({rate / copy:5.2f})    " for rate in rates))


def run_job(options: list[str] | None, words: list[str], hosts: str = "a") -> dict[str, Any]:
    """Runs a rank for each letter of `hosts`, which is its domain."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(hosts))}
    common |= {"LOCAL_RANK": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    common["LOCAL_WORLD_SIZE"] = str(len(hosts))
    command = [sys.executable, *([] if options is None else ["-m", "mxcomm", *options]), str(JOB), *words]
    with tempfile.TemporaryFile("w+") as log:
        # NCCL accepts several ranks on one GPU if it takes them for different hosts.
        places = (
            {"RANK": str(r), "NCCL_HOSTID": f"rank {r}", "MXCOMM_DOMAIN": h} for r, h in enumerate(hosts)
        )
        ranks = [
            subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | common | own) for own in places
        ]
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        for rank in ranks:
            rank.kill()
        log.seek(0)
        if any(codes):
            sys.exit(log.read())
        return next(json.loads(line) for line in log if line.startswith("{"))


def show(name: str, found: dict[str, Any], stock: dict[str, Any]) -> None:
    more = {key: round(found[key], 2) for key in ("nccl_gathers", "share_beside_products") if key in found}
    print(
        f"{name:28}{found['bits']:8.2f}{found['reported_bits']:10.2f}{found['step_ms']:10.1f}"
        f"{found['step_ms'] / stock['step_ms']:8.3f}{found['peak_mib'] - stock['peak_mib']:10}"
        f"{found['losses'][0]:8.2f} to {found['losses'][1]:.2f}  {more or ''}",
        flush=True,
    )


HEAD = f"{'':28}{'bits':>8}{'reported':>10}{'step ms':>10}{'/ stock':>8}{'more MiB':>10}    loss"


def report_nccl() -> None:
    job, short = ["--size", "0.5B", "--backend", "nccl", "--tokens", "4096"], ["--steps", "2", "6"]
    print(HEAD)
    show("stock", stock := run_job(None, [*job, *short], "ab"), stock)
    show("weights=int8:128", run_job(["--compress", "weights=int8:128"], [*job, *short], "ab"), stock)
    show("default", run_job([], job, "ab"), stock)
    show("default, LoRA", run_job([], [*job, "--lora"], "ab"), stock)


def report_overlap(traces: Path) -> None:
    """The host bounds a narrower model's step, so the GPU has run out of work when a gather starts."""
    job = ["--size", "0.9B", "--backend", "nccl", "--tokens", "8192", "--steps", "3", "6"]
    job += ["--profile", str(traces / "nccl.json.gz")]
    print(HEAD)
    show("stock", stock := run_job(None, job, "ab"), stock)
    show("default", run_job([], job, "ab"), stock)


def report_levels() -> None:
    found = run_job([], ["--size", "0.5B", "--backend", "nccl", "--tokens", "1024"], "aabb")
    print(f"2 ranks a host: {found['reported_bits']:.2f} bits between the hosts, by the report")
    print("{:.0f} ms a step, loss {:.2f} to {:.2f}".format(found["step_ms"], *found["losses"]), flush=True)


def report_compute(traces: Path) -> None:
    print(HEAD)
    for host_size in 8, 4, 1:
        job = ["--size", "2.7B", "--backend", "fake", "--tokens", "8192", "--steps", "5", "14"]
        job += ["--host-size", str(host_size)]
        show(f"stock, {host_size} a host", stock := run_job(None, job), stock)
        for place in ["cpu"] if host_size > 1 else ["cpu", "cuda"]:
            profile = ["--profile", str(traces / f"compute-{host_size}-{place}.json.gz")]
            found = run_job(["--cache-device", place], [*job, *profile])
            show(f"  --cache-device {place}", found, stock)
            assert found["digest"] == stock["digest"], "the losses are not the stock run's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--traces", type=Path, default=Path(tempfile.gettempdir()), help="a folder for profiles"
    )
    args = parser.parse_args()
    parts = {"bits": report_bits, "rates": report_rates, "nccl": report_nccl, "levels": report_levels}
    parts |= {"overlap": lambda: report_overlap(args.traces), "compute": lambda: report_compute(args.traces)}
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
