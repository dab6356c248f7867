"""Trains a small model under DeepSpeed in many ways: deepspeed_configs.py FOLDER DEVICE CONFIG...

Each rank saves what it has seen under each config in FOLDER/RANK.pt.
"""

import gc
import hashlib
import os
import sys
import warnings
from pathlib import Path

folder, device, names = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
os.environ["DS_ACCELERATOR"] = device

import deepspeed  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from deepspeed.moe.layer import MoE  # noqa: E402
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer  # noqa: E402
from deepspeed.utils import safe_get_full_grad  # noqa: E402
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint  # noqa: E402
from torch import nn  # noqa: E402

WIDTH, STEPS = 67, 3  # No parameter's size divides among two, three or four ranks.
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 10}}
WIDE = {"data_types": {"grad_accum_dtype": "fp32"}}
TWICE = {"gradient_accumulation_steps": 2}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
REGATHER = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 6000}


def config(stage, *more, **zero):
    zero = {"stage": stage, "reduce_bucket_size": 12000, "overlap_comm": False} | zero
    if stage == 3:
        zero = {"stage3_param_persistence_threshold": 3000} | REGATHER | zero
    whole = {"train_micro_batch_size_per_gpu": 1, "zero_force_ds_cpu_optimizer": False}
    for part in more:
        whole |= part
    return whole | {"gradient_clipping": 1.0, "zero_optimization": zero}


CONFIGS = {
    "0": config(0, TWICE),
    "0 bf16": config(0, BF16, {"communication_data_type": "fp32"}),
    "0 fp16": config(0, FP16, {"prescale_gradients": True}),
    "0 unannounced": config(0),
    "1 saved": config(1, BF16, TWICE),
    "1 bf16 optimizer saved": config(1, BF16, WIDE, TWICE),
    "1 bf16 optimizer unannounced": config(1, BF16, WIDE),
    "1 fp16 wide unannounced": config(1, FP16, WIDE),
    "1 scattered": config(1, BF16, contiguous_gradients=False),
    "2 saved": config(2, BF16, TWICE, overlap_comm=True),
    "2 fp16": config(2, FP16, {"communication_data_type": "fp32"}),
    "2 round robin": config(2, BF16, round_robin_gradients=True),
    "2 oversized": config(2, BF16, reduce_bucket_size=3000),
    "2 all-reduce": config(2, BF16, reduce_scatter=False),
    "2 scattered wide": config(2, BF16, WIDE, contiguous_gradients=False, overlap_comm=True),
    "2 offload": config(2, BF16, TWICE, **OFFLOAD),
    "2 unannounced": config(2),
    "2 reduce": config(2, BF16, use_multi_rank_bucket_allreduce=False),
    "3 saved": config(3, BF16, TWICE, overlap_comm=True),
    "3 fp16": config(3, FP16, {"communication_data_type": "fp32"}),
    "3 oversized": config(3, reduce_bucket_size=3000, stage3_prefetch_bucket_size=0),
    "3 all-reduce": config(3, BF16, reduce_scatter=False, stage3_use_all_reduce_for_fetch_params=True),
    "3 offload": config(3, BF16, offload_param={"device": "cpu"}, **OFFLOAD),
    "0 experts": config(0, BF16),
    "2 experts": config(2, BF16),
}


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner, bias=False), nn.Linear(inner, WIDTH, bias=False)
        self.faint = nn.Parameter(torch.zeros(7))  # In a group with a neighbour, its gradient would be lost.

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) + 2e-3 * self.faint.repeat(10)[:WIDTH]


class Model(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.blocks = nn.Sequential(Block(71), Block(37), Block(71))
        self.experts = MoE(WIDTH, Block(71), 2, ep_size=2, use_rts=False) if experts else None
        self.head = nn.Linear(WIDTH, 53, bias=False)

    def forward(self, x):
        x = self.blocks(x)
        return self.head(x if self.experts is None else x + self.experts(x)[0]).float().square().mean()


def digest(*things):
    """Takes tensors, and whatever holds them in a checkpoint."""
    found = hashlib.sha256()
    for thing in things:
        if isinstance(thing, torch.Tensor):
            found.update(thing.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes())
        elif isinstance(thing, dict | list | tuple):
            found.update(digest(*(thing.values() if isinstance(thing, dict) else thing)).encode())
    return found.hexdigest()


def weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return digest(*(p for name, p in model.named_parameters() if "deepspeed_experts" not in name))


def gradients(model):
    found = {name: safe_get_full_grad(parameter) for name, parameter in model.named_parameters()}
    return {name: each.float().cpu().clone() for name, each in found.items()}


def checkpoint(engine, path):
    engine.save_checkpoint(path, "last")
    files = sorted(path.glob(f"last/*rank_{dist.get_rank()}_mp*"))
    saved = [torch.load(file, weights_only=False) for file in files]
    assert saved
    if dist.get_rank() == 0 and "bf16 optimizer" not in path.name:  # DeepSpeed cannot convert that one.
        saved.append(get_fp32_state_dict_from_zero_checkpoint(path, "last"))
    engine.load_checkpoint(path, "last")
    return digest(saved)


def train(name):
    torch.manual_seed(0)
    model, seen = Model("experts" in name), {"digests": [], "gradients": {}}
    groups = [{"params": list(model.parameters()), "name": "all"}]
    if "experts" in name:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    optimizer = torch.optim.AdamW(groups, 1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIGS[name])
    data, dtype = torch.Generator().manual_seed(dist.get_rank()), engine.get_data_types()[0]

    def backward(factor=1.0):
        loss = engine(torch.randn(16, WIDTH, generator=data).add(0.5).to(engine.device, dtype))
        engine.backward(loss * factor)
        seen["digests"].append(digest(loss))

    def step(first=False, factor=1.0):
        for _ in range(engine.gradient_accumulation_steps() - 1):
            backward()
            engine.step()
        backward(factor)
        for _ in range(12 if first and "unannounced" in name else 0):
            backward(0.02)  # Rounding would take such small terms out of a running sum.
        if first and "round robin" not in name:  # There DeepSpeed cannot find them.
            seen["gradients"] = gradients(model)
        engine.step()

    for index in range(STEPS):
        step(first=index == 0)
    if "fp16" in name:
        before, skipped = weights(model), engine.skipped_steps
        step(factor=1e9 if dist.get_rank() == 1 else 1.0)
        seen["skipped"] = skipped, engine.skipped_steps, weights(model) == before
    if "saved" in name:
        with deepspeed.zero.GatheredParameters(model.head.weight, modifier_rank=0):
            model.head.weight.data.mul_(-0.5)
        step()
        seen["digests"].append(checkpoint(engine, folder / name))
        step()
    seen["weights"], seen["skips"] = weights(model), engine.skipped_steps
    engine.destroy()
    return seen


warnings.simplefilter("ignore")
# This all-reduce through shared memory serves only inference, and would be compiled at the start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# These save seconds: ZeRO imports Muon, which would load the compiler, and DeepSpeed often collects garbage.
torch.compile = lambda function=None, **_: function or (lambda given: given)
gc.freeze()
if device == "cpu":
    # DeepSpeed asks for a CPU with float16 instructions, which PyTorch does not need.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.use_deterministic_algorithms(True)  # Now `torch.empty` gives NaN, also for ZeRO-3's padding.
dist.init_process_group("gloo" if device == "cpu" else "nccl")
folder.mkdir(exist_ok=True)
torch.save({name: train(name) for name in names}, folder / f"{dist.get_rank()}.pt")
dist.destroy_process_group()
