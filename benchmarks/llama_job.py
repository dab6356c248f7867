"""Trains a Llama under FSDP2, in bfloat16 with float32 masters, and prints a line of JSON on its last steps.

    mxcomm lab --hosts 2 -- python -m mxcomm benchmarks/llama_job.py [--lora]

weight_changes.py runs it on a GPU. Bytes are the interface counters of all hosts, or with no other
interface the loopback's. The text is the source of Python's own library.
"""

import argparse
import hashlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

# The width, the inner width, the layers and the vocabulary.
SIZES = {"4M": (256, 688, 4, 2048), "0.5B": (1280, 3456, 22, 32000)}
SIZES |= {"0.9B": (4096, 11008, 4, 8192), "2.7B": (4096, 11008, 12, 32000)}


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = (
            nn.Linear(frozen.in_features, rank, False),
            nn.Linear(rank, frozen.out_features, False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def llama(size: str, lora: bool) -> nn.Module:
    width, inner, layers, vocabulary = SIZES[size]
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(not lora)
    for layer in model.model.layers if lora else ():
        for name in "q_proj", "k_proj", "v_proj", "o_proj":  # These make about 1% of the parameters.
            setattr(layer.self_attn, name, Adapted(getattr(layer.self_attn, name), width // 50))
    return model


def text(vocabulary: int) -> Tensor:
    """Each token stands for three bytes."""
    source = b"".join(path.read_bytes() for path in sorted(Path(argparse.__file__).parent.glob("*.py")))
    triples = torch.frombuffer(bytearray(source), dtype=torch.uint8).unfold(0, 3, 3).long()
    return (triples * torch.tensor([65599, 257, 1])).sum(1) % vocabulary


def sent_bytes() -> int:
    """Returns this rank's share of what the hosts have sent."""
    rows = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    sent, loopback = {row[0]: int(row[9]) for row in rows}, os.environ.get("NCCL_SOCKET_IFNAME") == "lo"
    if os.environ["RANK" if loopback else "LOCAL_RANK"] != "0":
        return 0
    return sum(count for name, count in sent.items() if (name == "lo") == loopback)


def reported_bytes() -> int:
    stats = sys.modules["mxcomm"].stats() if "mxcomm" in sys.modules else {}
    return sum(each.between_bytes for each in stats.values())


def settled_counts(device: torch.device) -> Tensor:
    dist.all_reduce(arrived := torch.zeros(1, device=device))
    arrived.item()
    return torch.tensor([sent_bytes(), reported_bytes()])


def beside_compute(profile: torch.profiler.profile) -> dict[str, float]:
    """Returns the time of the gathers' kernels, and the share of it in which one of the model's ran too."""
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    word = "delta_" if dist.get_backend() == "fake" else "AllGather"
    gathers = [e.time_range for e in kernels if word in e.name]
    products = [
        e.time_range for e in kernels if any(word in e.name for word in ("gemm", "nvjet", "flash", "sdpa"))
    ]
    both = sum(max(0, min(a.end, b.end) - max(a.start, b.start)) for a in gathers for b in products)
    total = sum(each.elapsed_us() for each in gathers)
    calls = sum("AllGather" in e.name for e in kernels)
    return {"nccl_gathers": calls, "gather_ms": total / 1e3, "share_beside_products": both / (total or 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="4M")
    parser.add_argument("--backend", choices=["gloo", "nccl", "fake"], default="gloo")
    parser.add_argument("--host-size", type=int, default=1, help="the ranks of each of 8 fake hosts")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--tokens", type=int, default=64, help="of each rank's step")
    parser.add_argument("--steps", type=int, nargs=2, default=[20, 30], help="between which it measures")
    parser.add_argument("--profile", type=Path, help="profile one more step, and save its trace here")
    args = parser.parse_args()
    device, (first, last) = torch.device("cpu" if args.backend == "gloo" else "cuda"), args.steps
    if args.backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=8 * args.host_size, store=FakeStore())
        if args.host_size > 1 and "mxcomm" in sys.modules:
            from whole_call import divide

            divide(dist.get_world_size(), args.host_size, device)
    else:
        dist.init_process_group(args.backend)
    with device:
        model = llama(args.size, args.lora)
    parameters, mesh = model.num_parameters(), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, (0.9, 0.95), fused=device.type == "cuda")
    windows = text(model.config.vocab_size).unfold(0, context := min(args.tokens, 1024), context).to(device)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(dist.get_rank()))
    batches, losses = order.repeat(8).to(device).split(args.tokens // context), []
    # No gradient arrives on the fake group, so fixed ones keep the weights moving.
    stand_ins = [torch.empty_like(parameter) for parameter in trained if args.backend == "fake"]
    for gradient in stand_ins:
        gradient.to_local().normal_()

    def step() -> float:
        began, tokens = time.perf_counter(), windows[batches[len(losses)]]
        (loss := model(tokens, labels=tokens).loss).backward()
        for parameter, gradient in zip(trained, stand_ins, strict=False):
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        return time.perf_counter() - began

    for _ in range(first):
        step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = settled_counts(device)
    seconds = statistics.median(step() for _ in range(first, last))
    counts = (settled_counts(device) - before).to(device)
    dist.all_reduce(counts)
    counted, reported = (8 * count / parameters / (last - first) for count in counts.tolist())
    found = {"parameters": parameters, "trained": sum(map(Tensor.numel, trained)), "step_ms": 1e3 * seconds}
    found |= {"bits": counted, "reported_bits": reported, "losses": [losses[0], losses[-1]]}
    found["digest"] = hashlib.sha256(repr(losses).encode()).hexdigest()[:16]
    if device.type == "cuda":
        # What lies outside PyTorch's allocator counts too. All ranks share the GPU, and are alike.
        (free, total), ranks = (
            torch.cuda.mem_get_info(),
            1 if args.backend == "fake" else dist.get_world_size(),
        )
        outside = (total - free) // ranks - torch.cuda.memory_reserved()
        found["peak_mib"] = (torch.cuda.max_memory_allocated() + outside) >> 20
    if args.profile:
        with torch.profiler.profile() as profile:
            step()
            torch.cuda.synchronize()
        found |= beside_compute(profile)
        if dist.get_rank() == 0:
            profile.export_chrome_trace(str(args.profile))
    if dist.get_rank() == 0:
        print(json.dumps(found), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
