"""Trains a TorchRec DLRM whose embedding exchange is compressed.

    torchrun --standalone --nproc-per-node 2 examples/dlrm.py [--movielens FOLDER] [--compare SEEDS]

It needs TorchRec and scikit-learn. The line to copy is `mxcomm.torchrec.compress(model)`.
"""

import argparse
import csv
import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchrec
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

import mxcomm.torchrec

DIM = 32
BATCH = 512  # a rank


class Clicks(NamedTuple):
    dense: Tensor  # [samples, dense features]
    ids: Tensor  # [samples, sparse features]
    labels: Tensor


def generated_clicks(samples: int = 100_000, features: int = 4, ids: int = 300) -> Clicks:
    """Makes clicks that follow from each id's hidden bias, and from how well two ids match."""
    rng = torch.Generator().manual_seed(0)
    dense = torch.randn(samples, 2, generator=rng)
    chosen = torch.randint(ids, (samples, features), generator=rng)
    hidden = torch.randn(features, ids, 3, generator=rng)[torch.arange(features), chosen]
    logits = (
        0.3 * dense[:, 0] + 0.7 * hidden[..., 0].sum(1) + 0.7 * (hidden[:, 0, 1:] * hidden[:, 1, 1:]).sum(1)
    )
    return Clicks(dense, chosen, torch.bernoulli(logits.sigmoid(), generator=rng))


def movielens(folder: Path) -> Clicks:
    """Reads MovieLens-100k as RecBole lays it out. A rating of 4 or 5 is a click."""

    def table(suffix: str) -> list[list[str]]:
        with open(folder / f"ml-100k.{suffix}", encoding="utf-8", newline="") as file:
            return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]

    users, items = ({row[0]: row for row in table(suffix)} for suffix in ("user", "item"))
    ratings = table("inter")
    # The user, gender, occupation, film, year and genres.
    fields = [(user, *users[user][2:4], item, *items[item][2:4]) for user, item, *_ in ratings]
    numbers: list[dict[str, int]] = [{} for _ in fields[0]]
    ids = [[n.setdefault(value, len(n)) for n, value in zip(numbers, row, strict=True)] for row in fields]
    ages = [[float(users[row[0]][1]) / 50] for row in ratings]
    labels = [float(float(row[2]) >= 4) for row in ratings]
    order = torch.randperm(len(ratings), generator=torch.Generator().manual_seed(0))
    return Clicks(*(torch.tensor(column)[order] for column in (ages, ids, labels)))


def build(data: Clicks, device: torch.device) -> nn.Module:
    configs = [
        torchrec.EmbeddingBagConfig(rows + 1, DIM, f"table{i}", feature_names=[f"feature{i}"])
        for i, rows in enumerate(data.ids.amax(0).tolist())
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.05})
    sharder = EmbeddingBagCollectionSharder()
    placement = {config.name: table_wise(i % dist.get_world_size()) for i, config in enumerate(configs)}
    plan = construct_module_sharding_plan(tables, placement, sharder, device_type=device.type)
    return DistributedModelParallel(
        DLRM(tables, data.dense.shape[1], [DIM], [64, 1], device),
        device=device,
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
        sharders=[sharder],
    )


def predict(model: nn.Module, data: Clicks, rows: Tensor, device: torch.device) -> Tensor:
    ids = data.ids[rows].t()
    keys = [f"feature{i}" for i in range(len(ids))]
    features = torchrec.KeyedJaggedTensor(
        keys, ids.flatten(), lengths=torch.ones(ids.numel(), dtype=torch.int32)
    )
    return model(data.dense[rows].to(device), features.to(device)).squeeze(1)


def train(
    data: Clicks, codec: str | None, seed: int, epochs: int, device: torch.device
) -> tuple[float, float]:
    """Returns the AUC on the last fifth of the data, with the codec on and with it off."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed * ranks + rank)
    model = build(data, device)
    if codec:
        mxcomm.torchrec.compress(model, codec)

    optimizer = torch.optim.Adam([p for _, p in in_backward_optimizer_filter(model.named_parameters())], 3e-3)
    known = len(data.labels) * 4 // 5
    shuffle = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(known, generator=shuffle).split(BATCH * ranks):
            rows = batch.tensor_split(ranks)[rank]
            logits = predict(model, data, rows, device)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, data.labels[rows].to(device)).backward()
            optimizer.step()

    @torch.no_grad()
    def auc() -> float:
        rows = torch.arange(known, len(data.labels))
        scores: list = [None] * ranks
        dist.all_gather_object(scores, predict(model, data, rows.tensor_split(ranks)[rank], device).cpu())
        return float(roc_auc_score(data.labels[rows], torch.cat(scores)))

    # A model can learn around a broken codec, so it is also evaluated without one.
    mxcomm.configure(enabled=False)
    off = auc()
    mxcomm.configure(enabled=True)
    return auc(), off


def compare(data: Clicks, codec: str, seeds: int, epochs: int, device: torch.device) -> Tensor:
    """Returns a row of AUCs for each seed: float32, the codec on, the codec off in evaluation."""
    return torch.tensor(
        [
            (train(data, None, s, epochs, device)[0], *train(data, codec, s, epochs, device))
            for s in range(seeds)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--codec", default="mx4:8")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument(
        "--movielens", type=Path, metavar="FOLDER", help="holds ml-100k.inter, .user and .item"
    )
    parser.add_argument(
        "--compare", type=int, metavar="SEEDS", help="also train in float32, with paired seeds"
    )
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

    data = movielens(args.movielens) if args.movielens else generated_clicks()
    if args.compare:
        aucs = compare(data, args.codec, args.compare, args.epochs, device)
        rows = [*enumerate(aucs), ("mean", aucs.mean(0))]
        report = "seed  float32  codec on  codec off\n"
        report += "\n".join(f"{seed:<6}{a:.4f}   {b:.4f}    {c:.4f}" for seed, (a, b, c) in rows)
    else:
        on, off = train(data, args.codec, 0, args.epochs, device)
        report = f"AUC {on:.4f} with {args.codec}, and {off:.4f} evaluated without it"
    if dist.get_rank() == 0:
        print(report, mxcomm.stats(), sep="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
