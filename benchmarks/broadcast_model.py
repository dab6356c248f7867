"""Broadcasts a language model's weights in bfloat16 after each step, with gloo and with the codec delta.

    mxcomm lab --hosts 2 --rate 1gbit -- python benchmarks/broadcast_model.py [--model distilbert/distilgpt2]

Rank 0 trains with AdamW, on float32 masters. The lab has no network, so load the model once beforehand.
Bytes are the interface counters. The exit status is 1 if the ranks end with different bits.
"""

import argparse
import hashlib
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import mxcomm
from llama_job import sent_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rate", type=float, default=1e-6, help="of learning")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--flat", action="store_true", help="broadcast one buffer that holds all tensors")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, local_files_only=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, local_files_only=True)
    tokens = torch.tensor(tokenizer(Path(argparse.__file__).read_text()[:60000])["input_ids"])
    optimizer, trains = torch.optim.AdamW(model.parameters(), args.rate), dist.get_rank() == 0
    sizes = [parameter.numel() for parameter in model.parameters()]
    weights = (flat := torch.zeros(sum(sizes), dtype=torch.bfloat16)).split(sizes)
    gains = []
    if trains:
        print("step   gloo: MB      ms   delta: MB      ms   fewer bytes  faster")

    for step in range(args.steps + 1):
        if trains and step:
            batch = tokens[128 * step :][:128].view(2, -1)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        found = []
        for package in dist, mxcomm:
            for tensor, parameter in zip(weights, model.parameters(), strict=True):
                tensor.copy_(parameter.detach().flatten()) if trains else tensor.zero_()
            dist.barrier()
            began, before = time.perf_counter(), sent_bytes()
            for tensor in [flat] if args.flat else weights:
                package.broadcast(tensor, 0)
            dist.barrier()
            seconds, sent = time.perf_counter() - began, sent_bytes() - before
            digest = hashlib.sha256(flat.view(torch.int16).numpy())
            dist.all_gather_object(ranks := [None] * dist.get_world_size(), (digest.digest(), sent))
            assert len({digest for digest, _ in ranks}) == 1
            found += sum(sent for _, sent in ranks) / 1e6, 1e3 * seconds
        if trains:
            gains.append((found[0] / found[2], found[1] / found[3]))
            print(
                "{:4}{:11.1f}{:8.0f}{:12.2f}{:8.0f}{:14.1f}{:8.1f}".format(step, *found, *gains[-1]),
                flush=True,
            )
    if trains:
        print(
            "{:43}{:14.1f}{:8.1f}".format(
                "median from step 1", *map(statistics.median, zip(*gains[1:], strict=True))
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
