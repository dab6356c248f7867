"""Trains a Llama under DeepSpeed in bfloat16 on CPUs, and prints a line of JSON on its last steps.

    mxcomm lab --hosts 2 -- python -m mxcomm benchmarks/deepspeed_job.py --stage 3 --regather [--lora]

Without `-m mxcomm` it is the baseline. Bits are for each parameter and step, by the interface counters of
all hosts.
"""

import argparse
import hashlib
import json
import os
import statistics
import time

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist

from llama_job import llama, sent_bytes, text

# This all-reduce through shared memory serves only inference, and would be compiled at the start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def settled_bytes() -> int:
    dist.all_reduce(torch.zeros(1))
    return sent_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument(
        "--regather",
        action="store_true",
        help="ZeRO-3 frees weights after their use and gathers them again for backward, as for a large model",
    )
    parser.add_argument("--zero", type=json.loads, default={}, help="more of zero_optimization, as JSON")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--tokens", type=int, default=64, help="of each rank's step")
    parser.add_argument("--steps", type=int, nargs=2, default=[20, 30], help="between which it measures")
    args = parser.parse_args()
    first, last = args.steps

    dist.init_process_group("gloo")
    model = llama("4M", args.lora)
    parameters, trained = model.num_parameters(), [p for p in model.parameters() if p.requires_grad]
    zero = {"stage": args.stage}
    if args.regather:  # The defaults are for billions of parameters, and would keep this whole model.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": parameters // 10}
        zero |= {"stage3_param_persistence_threshold": 10 * model.config.hidden_size}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
    config["zero_optimization"] = zero | args.zero
    found = {"parameters": parameters, "trained": sum(map(torch.Tensor.numel, trained))}
    optimizer = torch.optim.AdamW(trained, 1e-4, (0.9, 0.95))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    windows = text(model.config.vocab_size).unfold(0, args.tokens, args.tokens)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(dist.get_rank()))
    losses = []

    def step() -> float:
        began, tokens = time.perf_counter(), windows[order[len(losses)]][None]
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        losses.append(loss.item())
        return time.perf_counter() - began

    for _ in range(first):
        step()
    before = settled_bytes()
    seconds = statistics.median(step() for _ in range(first, last))
    dist.all_reduce(sent := torch.tensor(settled_bytes() - before))
    found |= {"step_ms": 1e3 * seconds, "bits": 8 * sent.item() / parameters / (last - first)}
    found["losses"] = [losses[0], losses[-1]]
    found["digest"] = hashlib.sha256(repr(losses).encode()).hexdigest()[:16]
    if dist.get_rank() == 0:
        print(json.dumps(found), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
