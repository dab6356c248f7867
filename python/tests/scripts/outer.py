"""DiLoCo's outer step and other calls that no adapter knows, and prints their errors: outer.py DEVICE"""

import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

device, errors = torch.device(sys.argv[1]), {}
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
rank = dist.get_rank()
terms = torch.randn(2, 1 << 16, generator=torch.Generator().manual_seed(0)).to(device)


def note(name, actual, exact):
    errors[name] = ((actual - exact).norm() / exact.norm()).item()


def reduce(name):
    dist.all_reduce(total := terms[rank].clone())
    note(name, total, terms.sum(0))


def outer_step():
    """Averages the float32 changes that the inner steps have made."""
    changes = [part.clone() for part in terms[rank].repeat(3).split(1 << 16)]
    for work in [dist.all_reduce(change, async_op=True) for change in changes]:
        work.wait()
    note("outer step", changes[-1], terms.sum(0))


def with_others():
    dist.all_reduce(loss := torch.tensor(1.03, device=device))
    note("loss", loss, torch.tensor(2.06, device=device))
    dist.all_reduce(parameter := torch.nn.Parameter(terms[rank].clone(), requires_grad=False))
    note("parameter", parameter, terms.sum(0))


def on_one_rank():
    reduce("named on one rank")


def coalesced(**options):
    """The small one stays exact beside the others."""
    name = f"coalesced {sorted(options)}"
    totals = [terms[rank].clone(), terms[rank, :8].clone(), -terms[rank]]
    with _coalescing_manager(**options) as batch:
        for total in totals:
            dist.all_reduce(total)
    batch.wait()
    note(f"{name}, sum", totals[2], -terms.sum(0))
    note(f"{name}, small", totals[1], terms.sum(0)[:8])
    wholes, shards = [torch.zeros_like(terms).view(-1) for _ in range(2)], torch.zeros_like(terms)
    with _coalescing_manager(**options) as batch:
        for whole in wholes:
            dist.all_gather_into_tensor(whole, terms[rank])
    batch.wait()
    note(f"{name}, gather", wholes[1], terms.view(-1))
    with _coalescing_manager(**options) as batch:
        for shard in shards:
            dist.reduce_scatter_tensor(shard, terms.view(-1).clone())
    batch.wait()
    note(f"{name}, scatter", shards[1], 2 * terms[rank])


class Server:
    def publish(self):
        for _ in range(8):
            dist.all_gather_into_tensor(whole := torch.zeros_like(terms).view(-1), terms[rank])
        note("delta", whole, terms.view(-1))
        reduce("a sum under delta")


outer_step()
with_others()
on_one_rank() if rank else reduce("named on one rank")
reduce("unnamed")
coalesced()
coalesced(async_ops=True)
if device.type == "cuda":
    coalesced(async_ops=True, device=device)
Server().publish()
if mxcomm := sys.modules.get("mxcomm"):
    with mxcomm.traffic("mine"):
        reduce("traffic")
    mxcomm.traffic("gradients")(reduce)("gradients by hand")
print("errors:", json.dumps(errors))
dist.destroy_process_group()
