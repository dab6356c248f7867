"""Calls whose results, and objects whose pickles, must stay what a release made them.

It uses public names alone, so that the release itself could write testdata/results-8345ec5.json.
"""

import hashlib
import itertools

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mxcomm

CODECS = ["mx4:8", "mx4:32:floor", "mx4:16:stochastic=5", "e4m3fn:32", "e5m2:row", "int8:512", "none"]


def values(*shape, seed=0, dtype=torch.float32):
    """Whole numbers times powers of two, which are the same with any library and processor."""
    draw = numpy.random.RandomState(1000 * seed + dist.get_rank())
    numbers = draw.randint(-999, 1000, shape) * 2.0 ** draw.randint(-14, -8, shape)
    return torch.from_numpy(numbers).to(dtype)


class Gradients(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(n) for n in (20_011, 7, 4096, 130))

    def forward(self, step):
        return sum((w * values(len(w), seed=10 * step + i)).sum() for i, w in enumerate(self.weights))


def calls(codec, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    splits = [[(3 * a + 5 * b) % 4 * 700 for b in range(size)] for a in range(size)]
    x = values(sum(splits[rank]), 600, dtype=dtype).requires_grad_()
    y = mxcomm.all_to_all(x, [row[rank] for row in splits], splits[rank], codec=codec)
    yield y, *torch.autograd.grad(y, x, values(*y.shape, seed=1, dtype=dtype))

    batch, dims = [5, 0, 9][:size], [12, 700, 33][:size]
    x = values(sum(batch), dims[rank] + 5, dtype=dtype)[:, 2:-3].requires_grad_()
    y = mxcomm.pooled_all_to_all(x, batch, dims, codec=codec, average_gradients=True)
    yield y, *torch.autograd.grad(y, x, values(*y.shape, seed=2, dtype=dtype))

    feedback = mxcomm.ErrorFeedback()
    for step, options in enumerate([{}, *[{"feedback": feedback, "key": "w"}] * 2]):
        total, shard = values(50_003, seed=step, dtype=dtype), torch.empty(5001, dtype=dtype)
        mxcomm.all_reduce(total, dist.ReduceOp.AVG, codec=codec, **options)
        whole = values(size * 5001, seed=step, dtype=dtype)
        mxcomm.reduce_scatter_tensor(shard, whole, codec=codec, **options | ({"key": "v"} if options else {}))
        mxcomm.all_gather_into_tensor(whole, shard, codec=codec)
        yield total, whole

    for feedback in None, mxcomm.ErrorFeedback():
        model = DistributedDataParallel(Gradients(), find_unused_parameters=True)
        mxcomm.ddp.register(model, codec=codec, feedback=feedback)
        for step in range(2):
            model(step).backward()
            yield [weight.grad for weight in model.parameters()]


def digests():
    """Returns a digest of this rank's results for each codec and type."""
    found = {}
    for codec, dtype in itertools.product(CODECS, [torch.float32, torch.bfloat16]):
        digest = hashlib.sha256()
        for results in calls(codec, dtype):
            for tensor in results:
                digest.update(tensor.detach().contiguous().view(torch.uint8).numpy().tobytes())
        found[f"{codec} {dtype}"] = digest.hexdigest()[:16]
    return found


def trained(steps, model=None, state=None):
    """Returns a DDP model, its hook's state and its last gradients."""
    model = model or DistributedDataParallel(nn.Linear(40, 3, bias=False))
    state = state or mxcomm.ddp.State(model, codec="mx4:8", feedback=mxcomm.ErrorFeedback())
    model.register_comm_hook(state, mxcomm.ddp.hook)
    for step in steps:
        model.zero_grad()
        model(values(1, 40, seed=step)).sum().backward()
    return model, state, model.module.weight.grad
