"""Makes torch.distributed's calls by hand, and prints the relative error of each."""

import json
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

device = torch.device(sys.argv[1])
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
rank, peer = dist.get_rank(), 1 - dist.get_rank()
group = DeviceMesh(device_type=device.type, mesh=[0, 1], mesh_dim_names=("cp",)).get_group()
other = dist.new_group()
torch.manual_seed(0)
both = torch.randn(2, 256, 128).to(device)
own, errors = both[rank], {}


def note(name, actual, expected):
    errors[name] = ((actual - expected).norm() / expected.norm()).item()


def all_reduce(name, values=own, expected=both.sum(0), **options):  # noqa: B008
    if work := dist.all_reduce(values := values.clone(), **{"group": group} | options):
        work.get_future().wait()
    note(name, values, expected)


def token_loss():
    all_reduce("whatever the script calls its function")


def collectives():
    all_reduce("all_reduce")
    all_reduce("async", async_op=True)
    all_reduce("mean", expected=both.mean(0), op=dist.ReduceOp.AVG)
    all_reduce("max", expected=both.amax(0), op=dist.ReduceOp.MAX)
    all_reduce("small", own[:127], both.sum(0)[:127])
    all_reduce("vector", own.flatten(), both.sum(0).flatten())
    all_reduce("float64", own.double(), both.double().sum(0))
    all_reduce("other group", group=other)
    token_loss()
    dist.all_gather(parts := [torch.empty_like(own).t().contiguous().view_as(own) for _ in both], own, group)
    note("all_gather to a list", torch.stack(parts), both)
    dist.reduce_scatter(
        part := torch.empty_like(own[:128]), [half.clone() for half in own.chunk(2)], group=group
    )
    note("reduce_scatter from a list", part, both.sum(0).chunk(2)[rank])
    note("functional", functional.all_reduce(own, "sum", group), both.sum(0))
    compiled = torch.compile(
        lambda x: functional.all_reduce(x, "sum", group) + 0, backend="aot_eager", fullgraph=True
    )
    note("compiled", compiled(own), both.sum(0))
    dist.broadcast(first := own.clone(), 0, group)
    note("broadcast", first, both[0])


def messages():
    inbox = torch.empty(128, 256, device=device)  # of another shape
    for sender in range(2):
        dist.send(own, peer, group) if rank == sender else dist.recv(inbox, peer, group)
    note("send", inbox.view_as(own), both[peer])
    for name, rows in ("batch", 256), ("small batch", 127):
        inbox = torch.empty_like(own[:rows])
        batch = [dist.P2POp(dist.isend, own[:rows], peer, group), dist.P2POp(dist.irecv, inbox, peer, group)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        note(name, inbox, both[peer, :rows])
    if device.type == "cpu":
        work, inbox = dist.isend(own, peer, group, tag=5), torch.empty_like(own)
        assert dist.recv(inbox, group=group, tag=5) == peer
        work.wait()
        note("from any rank", inbox, both[peer])


def tokens(name):
    """Rank 0 keeps three rows, and gets nothing from rank 1."""
    sends, receives = [[3, 253], [0, 256]][rank], [[3, 0], [253, 256]][rank]
    dist.all_to_all_single(got := own.new_empty(sum(receives), 128), own, receives, sends, other)
    note(name, got, [both[0, :3], torch.cat([both[0, 3:], both[1]])][rank])
    dist.all_to_all_single(
        counts := torch.empty(2, dtype=torch.int64, device=device), counts.new_tensor(sends)
    )
    assert counts.tolist() == receives


class Layer(nn.Module):
    def forward(self):
        collectives()
        tokens("all_to_all")
        counts = torch.arange(1000.0, 1128.0, device=device).view(2, 2, 32)
        dist.all_to_all_single(got := torch.empty_like(counts[rank]), counts[rank], group=other)
        note("counts", got, counts[:, rank])


Layer()()
all_reduce("outside a pass")
messages()
tokens("all_to_all outside a pass")
print("errors:", json.dumps(errors))
dist.destroy_process_group()
