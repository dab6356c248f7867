"""Each collective beside its namesake: the same result within the codec's error, or the same refusal."""

import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxcomm
from mxcomm._core.call import PreparedCall
from support import assert_same, gaussian, needs_gpu, round_trip

DTYPES = [torch.float32, torch.bfloat16, torch.float16] * 2 + [
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.complex64,
]
CODECS = {
    "mx4:8": 0.13,
    "mx4:16": 0.13,
    "int8": 0.02,
    "none": 0.02,
}  # The error of one rounding, in any type.


class Case:
    """One random call, the same on every rank but for its values."""

    def __init__(self, seed, groups, device):
        self.draw, self.seed, self.device = random.Random(seed), seed, device
        self.group, self.members = self.draw.choice(groups)
        self.size = len(self.members)
        self.rank = self.members.index(dist.get_rank()) if dist.get_rank() in self.members else 0
        self.dtype, self.async_op = self.draw.choice(DTYPES), self.draw.random() < 0.5
        self.tail = self.draw.choice([(), (1,), (5,), (64,), (3, 20), (0,)])
        self.name = self.draw.choice(
            ["all_to_all_single", "all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"]
        )
        self.codec, self.rows = self.draw.choice(list(CODECS)), self.draw.choice([0, 1, 2, 33, 700])
        self.op = self.draw.choice([ReduceOp.SUM] * 3 + [ReduceOp.AVG, ReduceOp.MAX, ReduceOp.BAND])
        self.style = self.draw.choice(["plain"] * 3 + ["offset", "strided", "parameter"])
        self.fault = self.draw.choice([None] * 8 + ["type", "sum"])
        self.splits = [[self.draw.choice([0, 1, 40]) for _ in self.members] for _ in self.members]
        self.even, self.flat = self.draw.random() < 0.4, self.draw.random() < 0.3

    def tensor(self, rows, source=True):
        shape = (rows, *self.tail)
        x = (
            gaussian(*shape, seed=100 * self.seed + self.rank) * (1 if self.dtype.is_floating_point else 9)
        ).to(self.device, self.dtype)
        if source and self.style == "offset":
            return torch.cat([x.new_zeros(3), x.flatten()])[3:].view(shape)
        if source and self.style == "strided":
            return torch.stack([x, x], -1)[..., 0]
        return x.requires_grad_(self.style == "parameter" and source and self.dtype.is_floating_point)

    def arguments(self, contiguous):
        """Returns new arguments, of which the first is the result."""
        rows, whole = self.rows, self.size * self.rows
        receives, sends = [row[self.rank] for row in self.splits], self.splits[self.rank]
        shapes, rest = {
            "all_to_all_single": ((whole, whole), (None, None))
            if self.even
            else ((sum(receives), sum(sends)), (receives, sends)),
            "all_reduce": ((rows,), (self.op,)),
            "reduce_scatter_tensor": ((rows, whole), (self.op,)),
            "all_gather_into_tensor": ((whole, rows), ()),
        }[self.name]
        *outputs, x = [self.tensor(count, source=i == len(shapes) - 1) for i, count in enumerate(shapes)]
        if self.name == "all_to_all_single" and self.fault == "sum":
            rest = [1 + count for count in receives], sends
        elif self.name == "all_to_all_single" and self.even and self.flat:
            outputs = [outputs[0].flatten()]
        if self.name == "all_gather_into_tensor" and self.fault == "type":
            outputs = [outputs[0].to(torch.int16)]
        return *outputs, x.contiguous() if contiguous else x, *rest

    def outcome(self, module, contiguous=False, **options):
        arguments = self.arguments(contiguous)
        try:
            with torch.no_grad():
                work = getattr(module, self.name)(
                    *arguments, group=self.group, async_op=self.async_op, **options
                )
            assert (work is not None) == (self.async_op and dist.get_rank() in self.members)
            if work is not None:
                work.wait()
        except (RuntimeError, ValueError, TypeError) as error:
            return error
        return arguments[0].detach().cpu()


def check_random_calls(seeds, device="cpu"):
    world = list(range(dist.get_world_size()))
    groups = [(None, world), (dist.group.WORLD, world)] + [
        (dist.new_group(r), r) for r in ([0, world[-1]], [1])
    ]
    seen = set()
    warnings.simplefilter("ignore")
    for seed in seeds:
        case = Case(seed, groups, device)
        if case.op is ReduceOp.BAND and case.name == "reduce_scatter_tensor":
            continue
        # PyTorch takes some strided tensors only to misread them, so it gets their values in order.
        theirs = case.outcome(dist, contiguous=True)
        left = case.dtype not in DTYPES[:3] or case.op not in (ReduceOp.SUM, ReduceOp.AVG)
        ours = case.outcome(mxcomm, contiguous=left, codec=case.codec)
        what = f"seed {seed}: {vars(case)}: {ours!r} against {theirs!r}"
        seen.add(isinstance(theirs, Exception))
        assert isinstance(ours, Exception) == isinstance(theirs, Exception), what
        if isinstance(theirs, Exception):
            continue
        if case.dtype not in DTYPES[:3]:
            assert torch.equal(ours, theirs), what
        else:
            # Terms may cancel, and a few values may all be unlucky.
            allowed = 2 * CODECS[case.codec] * (theirs.float().norm() + 2 * case.size)
            assert ours.shape == theirs.shape and (ours.float() - theirs.float()).norm() <= allowed, what
    assert seen == {False, True}


def test_random_calls(ranks):
    ranks(3).run(check_random_calls, range(500))


@needs_gpu
def test_random_calls_on_nccl(ranks):
    ranks(2, "nccl").run(check_random_calls, range(300), "cuda")


def check_switched_off():
    mxcomm.configure(enabled=False)
    # The peer has no mxcomm.
    module, rank = [mxcomm, dist][dist.get_rank()], dist.get_rank()
    with mock.patch.object(PreparedCall, "run", side_effect=AssertionError("a call reached the link")):
        for dtype, op in [
            (torch.float32, ReduceOp.SUM),
            (torch.float64, ReduceOp.MAX),
            (torch.int32, ReduceOp.BOR),
        ]:
            x, part = torch.full((4, 8), 1 + rank, dtype=dtype), torch.empty(2, 8, dtype=dtype)
            module.all_reduce(x, op)
            assert (x == (2 if op is ReduceOp.MAX else 3)).all()
            module.reduce_scatter_tensor(part, x)
            module.all_gather_into_tensor(x, part)
            module.all_to_all_single(out := torch.empty_like(x), x, async_op=True).wait()
            assert (out == part[0, 0]).all()

        x = gaussian(6, [3, 5][rank]).requires_grad_()
        y = mxcomm.pooled_all_to_all(x, [2, 4], [3, 5], average_gradients=True)
        assert_same(y.detach(), torch.cat([gaussian(6, 3), gaussian(6, 5)], 1).split([2, 4])[rank])
        y.backward(y.detach())
        assert_same(x.grad, x.detach() / 2)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        mxcomm.ddp.register(model)
        model(torch.full((1, 2), 1.1 * rank)).backward()
        assert_same(model.module.weight.grad, torch.full((1, 2), 0.55))
    return {name: (s.calls, s.raw_bytes == s.encoded_bytes > 0) for name, s in mxcomm.stats().items()}


def test_switched_off_every_call_is_pytorchs_own_and_still_counted(ranks):
    counted = ranks(2).run(check_switched_off)[0]
    assert counted["all_reduce"] == counted["ddp"] == counted["pooled_all_to_all.backward"] == (1, True)


def check_ways_to_name_a_group(path):
    rank, x = dist.get_rank(), gaussian(4, 32, seed=dist.get_rank())
    expected = mxcomm.all_to_all(x).detach()
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
    store = dist.FileStore(str(path), 2)
    backend = dist.ProcessGroupGloo(dist.PrefixStore("bare", store), rank, 2)
    stateless = dist.ProcessGroup(store, rank, 2)
    stateless._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    stateless._register_backend(
        x.device, dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, 2)
    )
    for group in mesh["ep"], (mesh, 1), mesh.get_group("ep").group_name, stateless, backend:
        assert_same(mxcomm.all_to_all(x, group=group).detach(), expected)
        mxcomm.all_reduce(ones := torch.ones(64), group=group)
        mxcomm.all_reduce(ones, ReduceOp.MAX, group=group)
        assert (ones == 2).all()
    with pytest.raises(ValueError, match="no single dimension"):
        mxcomm.all_reduce(x, group=mesh)
    with pytest.raises(mxcomm.MismatchError, match="8 values"):
        mxcomm.all_reduce(torch.ones(8 << rank), group=stateless)


def test_every_way_to_name_a_group(ranks, tmp_path):
    ranks(2).run(check_ways_to_name_a_group, tmp_path / "store")


def check_functional_results():
    def pending(x):
        result = functional.all_reduce(x, "sum", dist.group.WORLD)
        assert type(result) is functional.AsyncCollectiveTensor
        return result

    x = gaussian(4, 32)
    expected = round_trip(2 * x, "mx4:8").chunk(2)[dist.get_rank()].repeat(2, 1)
    mxcomm.all_to_all_single(out := pending(x), pending(x))
    assert_same(out + 0, expected)
    y = mxcomm.all_to_all(leaf := x.clone().requires_grad_())
    y.backward(pending(torch.ones(4, 32)))
    assert (leaf.grad == 2).all()
    assert_same(mxcomm.all_to_all(pending(x)).detach(), expected)
    mxcomm.all_reduce(total := pending(torch.ones(64)))
    assert (total == 4).all()
    assert_same(mxcomm.encode(pending(x)), mxcomm.encode(2 * x))


def test_results_of_functional_collectives_are_tensors_like_any(ranks):
    ranks(2).run(check_functional_results)


def test_a_dry_run_on_the_fake_group_is_not_refused():
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        mxcomm.all_reduce(torch.ones(1024))
        assert mxcomm.all_to_all(torch.ones(10, 8), [1, 2, 3, 4], [4, 2, 2, 2]).shape == (10, 8)
        assert mxcomm.stats()["all_reduce"].encoded_bytes == 2 * 3 * 144
    finally:
        dist.destroy_process_group()
