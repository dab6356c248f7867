"""Sends what no codec serves, and checks that it arrives."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Embedding(1000, 64, sparse=True))
model(torch.tensor([rank, 5])).sum().backward()
assert model.module.weight.grad.to_dense()[:6, 0].tolist() == [0.5, 0.5, 0, 0, 0, 1]

for values in torch.ones(()), torch.ones(0), torch.ones(3, dtype=torch.complex64), torch.ones(3, 2).t():
    dist.all_reduce(values)
    assert (values == 2).all()
dist.all_to_all_single(torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.int64))
dist.all_gather_object(names := [None, None], f"rank {rank}")
assert names == ["rank 0", "rank 1"]

own, parts = torch.full((100,), rank + 1.0), [torch.zeros(100), torch.zeros(100)] if rank == 0 else None
dist.gather(own, parts, 0)
dist.scatter(back := torch.zeros(100), parts, 0)
assert torch.equal(back, own)
dist.reduce(own, 1)
assert rank == 0 or (own == 3).all()
dist.barrier()
dist.destroy_process_group()
