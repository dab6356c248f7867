"""What stays exact even when a job names a lossy codec for its weights."""

import logging
import warnings
from unittest import mock

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import mxcomm
from support import assert_same, gaussian, on_new_ranks, relative_error


def codes():
    """Any bits at all, as QLoRA keeps its 4-bit codes in bfloat16."""
    bits = torch.randint(-(1 << 15), 1 << 15, (300, 256), generator=torch.Generator().manual_seed(0))
    return bits.short()


class Adapted(nn.Module):
    """Has frozen codes beside a trained matrix."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(codes().view(torch.bfloat16), requires_grad=False)
        self.adapter = nn.Linear(256, 256, dtype=torch.bfloat16)

    def forward(self, x):
        self.seen = self.packed.detach().clone()
        return self.adapter(x)


class Model(nn.Module):
    """Notes the parameters that its forward pass saw."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.body = nn.Embedding(300, 256), nn.Linear(256, 256)
        self.lm_head = nn.Linear(256, 300, bias=False)
        self.lm_head.weight = self.embed.weight
        self.bfloat16()
        self.adapted = Adapted()

    def forward(self, tokens):
        self.seen = [p.detach().clone() for p in (self.lm_head.weight, self.body.weight)]
        return self.lm_head(self.adapted(self.body(self.embed(tokens)))).float().square().mean()


def in_fsdp1(model, **options):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def check_frozen_and_tied():
    plain, first, second = Model(), Model(), Model()
    fsdp.fully_shard(second.adapted)
    options = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy([Adapted])}
    for model, wrapped in (first, in_fsdp1(first, **options)), (second, fsdp.fully_shard(second)):
        wrapped(torch.arange(64)).backward()
        packed, (head, body) = model.adapted.seen, model.seen
        assert_same([packed.view(torch.int16), head], [codes(), plain.lm_head.weight.data])
        assert 0.001 < relative_error(body, plain.body.weight) < 0.02


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.in_training = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.always(x).sum() + (self.in_training(x).sum() if self.training else 0)


def check_saving_after_a_prefetch():
    """Evaluation prefetches a unit that it never runs, whose rounded copy is still there at the save."""
    model = in_fsdp1(TwoHeads(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), forward_prefetch=True)
    for _ in range(2):
        model.train()(gaussian(4, 256)).backward()
        with torch.no_grad():
            model.eval()(gaussian(4, 256))
        assert_same(model.state_dict(), TwoHeads().state_dict())


def check_rounded_weights():
    warnings.simplefilter("ignore")
    with mock.patch.object(logging.getLogger("mxcomm"), "warning") as warning:
        mxcomm.install({"weights": "int8:128"}, exact=["lm_head"])
        check_frozen_and_tied()
        check_saving_after_a_prefetch()
    return [call.args[1] for call in warning.call_args_list]


def test_frozen_tied_and_saved_weights_are_exact_and_one_warning_says_the_risk():
    (first,), second = on_new_ranks(2, check_rounded_weights)
    assert "int8:128 for weights" in first and "reinforcement learning" in first and not second
