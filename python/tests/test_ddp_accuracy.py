import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mxcomm
from support import need_module

need_module("sklearn")


def held_out_loss(images, labels, seed, variant):
    torch.manual_seed(seed)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    if variant != "float32":
        mxcomm.ddp.register(model, feedback=mxcomm.ErrorFeedback() if variant == "feedback" else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)
    train, test = torch.randperm(len(labels)).split(1400)
    for _ in range(200):
        batch = train[torch.randint(len(train), (dist.get_world_size(), 32))[dist.get_rank()]]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return nn.functional.cross_entropy(model.module(images[test]), labels[test]).item()


def test_the_digits_are_learnt_as_well_as_in_float32(ranks):
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    means = {
        variant: sum(ranks(2).run(held_out_loss, *data, seed, variant)[0] for seed in range(5)) / 5
        for variant in ("float32", "mx4", "feedback")
    }
    print(f"mean test loss: {means}")
    assert means["float32"] < 0.2
    assert len(set(means.values())) == 3
    assert means["mx4"] == pytest.approx(means["float32"], abs=0.005)
    assert means["feedback"] == pytest.approx(means["float32"], abs=0.005)
