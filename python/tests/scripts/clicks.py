"""Trains TorchRec's DLRM: clicks.py (plain | own_codecs | collection) DEVICE"""

import sys

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import fbgemm_qcomm_codec, model_parallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

kind, device = sys.argv[1], torch.device(sys.argv[2])
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
torch.manual_seed(dist.get_rank())
keys = [f"feature{i}" for i in range(4)]
configs = [torchrec.EmbeddingBagConfig(50, 32, f"table_{key}", feature_names=[key]) for key in keys]
tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
_apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 100})
casts = fbgemm_qcomm_codec.QCommsConfig(*[fbgemm_qcomm_codec.CommType.FP16] * 2)
registry = (
    fbgemm_qcomm_codec.get_qcomm_codecs_registry(casts, device=device) if kind == "own_codecs" else None
)
sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)
placement = {config.name: sharding_plan.table_wise(i % 2) for i, config in enumerate(configs)}
plan = sharding_plan.construct_module_sharding_plan(tables, placement, sharder, 1, 2, device.type)
model = DLRM(tables, 2, [32], [256, 128, 1], device)
parts = {
    "device": device,
    "plan": ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
    "sharders": [sharder],
}
if kind == "collection":
    model = model_parallel.DMPCollection(
        model, world_size=4, sharding_group_size=2, global_pg=dist.group.WORLD, **parts
    )
else:
    model = model_parallel.DistributedModelParallel(module=model, **parts)

optimizer = torch.optim.Adam([p for _, p in in_backward_optimizer_filter(model.named_parameters())], 3e-3)
losses = []
for _ in range(30):
    ids = torch.randint(50, (4, 256))
    features = torchrec.KeyedJaggedTensor(
        keys, ids.flatten(), lengths=torch.ones(ids.numel(), dtype=torch.int32)
    )
    logits = model(torch.ones(256, 2, device=device), features.to(device)).squeeze(1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, (ids[0] % 2).to(logits))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if kind == "collection":
        model.sync()
    losses.append(loss.item())
print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, all {losses}")
dist.destroy_process_group()
