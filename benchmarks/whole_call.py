"""Times whole collectives on one GPU, as one rank of a large group whose wire costs nothing.

    python benchmarks/whole_call.py [--ranks 8 72 256] [--host-size 8]

The group is PyTorch's fake one, so what remains is mxcomm's own time: on the host, and in its kernels. That
group's all-gather makes a copy for each rank, which no real one does, so another of its calls stands in.
Results are checked first, on a group that answers as if every peer held this rank's values. The exit status
is 1 if any differs.
"""

import argparse
import base64
import collections
import datetime
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm
from mxcomm._compat import groups, nccl, timeouts
from mxcomm._core import control, group

ROWS, WIDTH = 1024, 7168


def gaussian(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def round_trip(x: Tensor, codec: str) -> Tensor:
    return mxcomm.decode(mxcomm.encode(x, codec), codec, x.shape)


def new_splits(ranks: int) -> Iterator[list[int]]:
    """Routes each row to a random rank, anew for every call."""
    draw = random.Random(ranks)
    while True:
        counts = [0] * ranks
        for rank in draw.choices(range(ranks), k=ROWS):
            counts[rank] += 1
        yield counts


def host_microseconds(calls: list[Callable[[], object]]) -> float:
    """Returns the median time of a call. The GPU is kept from falling behind, which would block launches."""
    times = []
    for index, call in enumerate(calls):
        if index % 20 == 0:
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 5 :]) * 1e6


def kernel_microseconds(call: Callable[[], object], repeats: int = 10) -> dict[str, float]:
    """Returns the time of each kernel or copy in one call, by the profiler."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.time_range.elapsed_us() / repeats
    return times


class Mirror:
    """A backend whose all-to-all hands back what it is given, or this rank's share of it from all."""

    def __init__(self, same_share: bool) -> None:
        self.same_share = same_share

    def alltoall_base(self, dst: Tensor, src: Tensor, receives: list[int], sends: list[int], _: Any) -> None:
        dst.copy_(src[: sends[0]].repeat(len(dst) // sends[0] + 1)[: len(dst)] if self.same_share else src)

    def _allgather_base(self, dst: Tensor, src: Tensor, _: Any) -> None:
        dst.copy_(src.repeat(len(dst) // len(src)))

    def allreduce(self, *_: Any) -> None:
        pass


class Silent:
    """The fake backend, without the copies that its all-gather makes."""

    def __init__(self, fake: Any) -> None:
        self.allreduce, self.alltoall_base = fake.allreduce, fake.alltoall_base

    def _allgather_base(self, dst: Tensor, src: Tensor, _: Any) -> Any:
        return self.allreduce([src])


def use(make: Callable[[Any], Any]) -> None:
    """Gives later calls other backends, which `make` derives from the fake ones."""
    link = group.member(None).link(torch.device("cuda", 0))
    link.backend = make(groups.backend_of(dist.group.WORLD, link.device))
    for level in link.inner.backends if link.inner else ():
        link.inner.backends[level] = make(link.inner.fakes[level])
    group.member(None).calls.clear()


def divide(ranks: int, host_size: int, device: torch.device) -> None:
    """Has the fake ranks say that they are on hosts of this size, and gives them fake inner groups."""
    labels = [base64.b64encode(b"stated %d" % (rank // host_size)).decode() for rank in range(ranks)]
    answers = [json.dumps({"Data": label}).encode() for label in labels]
    link = group.member(None).link((probe := torch.zeros(1024, device=device)).device)
    link.alone = False
    nccl.is_nccl = lambda *_: True  # Only NCCL gets inner groups.

    def connect(parent: Any, device: Any, store: Any, members: list[int], name: str) -> Any:
        return torch._C._distributed_c10d.FakeProcessGroup._create_internal(0, len(members))

    with (
        mock.patch.object(control.Messenger, "share", lambda *_: answers),
        mock.patch.object(nccl, "connect", connect),
        mock.patch.object(timeouts, "getter", lambda *_: datetime.timedelta),
    ):
        mxcomm.all_reduce(probe)
    if link.inner:
        link.inner.fakes = dict(link.inner.backends)


def is_right(ranks: int, host_size: int, values: int) -> bool:
    x, splits = gaussian(ROWS, WIDTH), next(new_splits(ranks))
    use(lambda _: Mirror(False))
    mxcomm.all_to_all_single(out := torch.empty_like(x), x, splits, splits)
    # Every stretch of the tensor is the same, so this rank's sum is right for all ranks.
    shard = gaussian(16)
    term = total = round_trip(shard.float() * host_size, "mx4:16")
    for _ in range(ranks // host_size - 1):
        total = total + term
    use(lambda _: Mirror(True))
    mxcomm.all_reduce(whole := shard.repeat(values // ranks // 4096 * 256 * ranks))
    expected = round_trip(total, "mx4:16").bfloat16().expand(len(whole) // 16, -1)
    return torch.equal(out, round_trip(x, "mx4:8").bfloat16()) and torch.equal(whole.view(-1, 16), expected)


def time_hosts(ranks: int) -> None:
    x, out, bucket = gaussian(ROWS, WIDTH), gaussian(ROWS, WIDTH), gaussian(25 << 19)
    splits = list(itertools.islice(new_splits(ranks), 1001))
    pairs = [(receives, [receives[0], *sends]) for receives in splits for sends in [receives[:0:-1]]]
    for name, ours, stock, arguments in [
        (
            "all_to_all_single",
            mxcomm.all_to_all_single,
            dist.all_to_all_single,
            [(out, x, *p) for p in pairs],
        ),
        ("all_reduce, 25 MiB", mxcomm.all_reduce, dist.all_reduce, [(bucket,)] * 1000),
    ]:
        times = []
        for function, check in (ours, "first"), (ours, "always"), (stock, "always"):
            mxcomm.configure(check=check)
            times.append(host_microseconds([partial(function, *each) for each in arguments]))
        print(f"  host, {name:19} first {times[0]:6.1f} us, always {times[1]:6.1f}, PyTorch {times[2]:5.1f}")


def time_kernels(ranks: int, mebibytes: int) -> None:
    source = gaussian(mebibytes << 19)
    tensor = torch.empty_like(source)
    copy = sum(kernel_microseconds(lambda: tensor.copy_(source)).values())
    # The copy brings back random values. The terms that "arrive" are what this call leaves in the workspace.
    use(lambda _: Mirror(True))
    mxcomm.all_reduce(tensor.copy_(source))
    use(Silent)
    times = kernel_microseconds(lambda: mxcomm.all_reduce(tensor.copy_(source)))
    ours = {name: took for name, took in times.items() if "memcpy" not in name.lower()}
    total, parts = (
        sum(ours.values()),
        ", ".join(f"{name[:24]} {took:.1f}" for name, took in sorted(ours.items())),
    )
    print(f"  kernels, {mebibytes:3} MiB {total:6.1f} us = {total / copy:.2f} copies of {copy:.1f} ({parts})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 72, 256])
    parser.add_argument("--host-size", type=int, default=1, choices=[1, 2, 4, 8], help="for two levels")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {mxcomm.kernel('cuda')}, torch {torch.__version__}, bfloat16")
    all_right, nccl.is_nccl = True, lambda *_: True
    for ranks in args.ranks:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        mxcomm.configure(sample_every=100, check="first")
        divide(ranks, args.host_size, torch.device("cuda"))
        right = all(is_right(ranks, args.host_size, mebibytes << 19) for mebibytes in (25, 512))
        all_right &= right
        print(f"{ranks} ranks: results {'right' if right else 'WRONG'}")
        use(Silent)
        time_hosts(ranks)
        mxcomm.configure(sample_every=0, check="first")
        for mebibytes in (25, 512):
            time_kernels(ranks, mebibytes)
        use(lambda fake: fake)
        dist.destroy_process_group()
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    main()
