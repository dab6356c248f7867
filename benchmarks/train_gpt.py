"""Trains a byte-level GPT on a text file once for each codec and seed, and records the validation loss.

    python benchmarks/train_gpt.py TEXT RESULTS.jsonl [--codecs none rot3 rot2+feedback]
    python benchmarks/train_chart.py RESULTS.jsonl CHART.svg

One GPU stands for four hosts. Each has a batch of its own, and their gradients are averaged with
the roundings of the DDP hook. Runs with the same seed start from the same weights and see the same batches.
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import mxcomm

HOSTS, BATCH, CONTEXT = 4, 8, 256  # BATCH is each host's
LAYERS, WIDTH, HEADS, VOCABULARY = 6, 384, 6, 256
PEAK_RATE, WARMUP_STEPS = 1e-3, 100
HELD_OUT = 4096  # windows of CONTEXT bytes
CODECS, FEEDBACK = ["mx4:16", "rot4", "rot3", "rot2"], "+feedback"

# All parameters lie in one vector. Each is whole groups long, so each starts a new group, as in the hook.
GROUP = 128
BLOCK = [(1, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (1, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
SHAPES = [(VOCABULARY, WIDTH), (CONTEXT, WIDTH), *BLOCK * LAYERS, (1, WIDTH), (WIDTH, VOCABULARY)]
SIZES = [rows * cols for rows, cols in SHAPES]
assert all(size % GROUP == 0 for size in SIZES)


def host_losses(weights: Tensor, windows: Tensor) -> Tensor:
    """Returns each host's mean loss, from its row of the weights and its BATCH windows."""
    parts = (part.view(HOSTS, *shape) for part, shape in zip(weights.split(SIZES, 1), SHAPES, strict=True))

    def norm(x: Tensor) -> Tensor:
        gain: Tensor = 1 + next(parts)
        return F.layer_norm(x, (WIDTH,)) * gain

    windows = windows.view(HOSTS, BATCH, CONTEXT + 1).long()
    inputs, targets = windows[..., :-1].flatten(1), windows[..., 1:].flatten()
    with torch.autocast(weights.device.type, torch.bfloat16, cache_enabled=False):
        x = F.one_hot(inputs, VOCABULARY).bfloat16() @ next(parts) + next(parts).repeat(1, BATCH, 1)
        for _ in range(LAYERS):
            heads = (norm(x) @ next(parts)).view(HOSTS * BATCH, CONTEXT, 3 * HEADS, -1)
            query, key, value = (part.transpose(1, 2) for part in heads.chunk(3, 2))
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + attended.transpose(1, 2).reshape(x.shape) @ next(parts)
            x = x + F.gelu(norm(x) @ next(parts)) @ next(parts)
        logits = norm(x) @ next(parts)
    return F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none").view(HOSTS, -1).mean(1)


def rounded(values: Tensor, codec: str) -> Tensor:
    return mxcomm.decode(mxcomm.encode(values, codec), codec, values.shape)


def average(gradients: Tensor, codec: str) -> Tensor:
    """Rounds each host's row, adds the rows in order, and rounds their mean."""
    return rounded(functools.reduce(torch.add, rounded(gradients / HOSTS, codec)), codec)


def average_with_feedback(gradients: Tensor, codec: str, residuals: Tensor) -> Tensor:
    """Is `average`, with what the roundings leave out kept in each host's row of the residuals."""
    residuals += gradients
    terms = rounded(residuals, codec)
    residuals -= terms
    total = functools.reduce(torch.add, terms)
    # A shard's owner puts its own residual through the second rounding too, so that one residual serves.
    edges = [len(total) // GROUP * host // HOSTS * GROUP for host in range(HOSTS + 1)]
    shards = [slice(edges[host], edges[host + 1]) for host in range(HOSTS)]
    for host, shard in enumerate(shards):
        total[shard] += residuals[host, shard]
    result = rounded(total, codec)
    for host, shard in enumerate(shards):
        torch.sub(total[shard], result[shard], out=residuals[host, shard])
    return result / HOSTS


def learning_rate(step: int, steps: int) -> float:
    """Warms up, and falls along a cosine to a tenth of the peak."""
    return PEAK_RATE * min(1, (step + 1) / WARMUP_STEPS) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """Takes the step once, which loads its kernels, and returns a CUDA graph's replay of it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def train(windows: Tensor, codec: str, feedback: bool, seed: int, steps: int) -> Tensor:
    """Returns the weights after so many steps of AdamW. No window is seen twice."""
    torch.manual_seed(seed)
    initial = [torch.randn(rows * cols) * (0.02 if rows > 1 else 0) for rows, cols in SHAPES]
    weights = torch.cat(initial).cuda()
    batches = windows[torch.randperm(len(windows))[: steps * HOSTS * BATCH]].split(HOSTS * BATCH)
    batch, rate = batches[0].clone(), torch.tensor(learning_rate(0, steps), device="cuda")
    optimizer = torch.optim.AdamW([weights], rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=True)
    residuals = weights.new_zeros(HOSTS, len(weights)) if feedback else None

    def step() -> None:
        replicas = weights.expand(HOSTS, -1).requires_grad_()
        (gradients,) = torch.autograd.grad(host_losses(replicas, batch).sum(), replicas)
        if residuals is None:
            weights.grad = average(gradients, codec)
        else:
            weights.grad = average_with_feedback(gradients, codec, residuals)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    replay = graphed(step)
    for index in range(1, steps):
        batch.copy_(batches[index])
        rate.fill_(learning_rate(index, steps))
        replay()
    torch.cuda.synchronize()
    return weights


def validation_loss(weights: Tensor, windows: Tensor) -> float:
    losses = [host_losses(weights.expand(HOSTS, -1), batch) for batch in windows.split(HOSTS * BATCH)]
    return torch.cat(losses).mean().item()


def shuffled_windows(text: bytes) -> Tensor:
    """Cuts the text into rows of CONTEXT + 1 bytes that do not overlap, in a fixed random order."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=Path, help="gets a line of JSON as each run ends")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--codecs",
        nargs="+",
        default=["none", *(codec + option for option in ("", FEEDBACK) for codec in CODECS)],
        help=f"with groups of up to {GROUP} values; {FEEDBACK} after a name adds error feedback",
    )
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    try:
        text = args.text.read_bytes()
        gradient = torch.zeros(sum(SIZES))
        encoded = {name: len(mxcomm.encode(gradient, name.removesuffix(FEEDBACK))) for name in args.codecs}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(text) < (needed := (HELD_OUT + args.steps * HOSTS * BATCH) * (CONTEXT + 1)):
        parser.error(f"{args.steps} steps need {needed:,} bytes of text, and {args.text} has {len(text):,}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    windows = shuffled_windows(text).cuda()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sum(SIZES):,} parameters")
    with args.results.open("w") as results:
        for seed in range(args.seeds):
            for name in args.codecs:
                start, codec = time.perf_counter(), name.removesuffix(FEEDBACK)
                weights = train(windows[HELD_OUT:], codec, codec != name, seed, args.steps)
                run = {
                    "codec": name,
                    "seed": seed,
                    "steps": args.steps,
                    "bits": 8 * encoded[name] / sum(SIZES),
                    "bytes_a_host": args.steps * encoded[name] * 2 * (HOSTS - 1) // HOSTS,
                    "loss": validation_loss(weights, windows[:HELD_OUT]),
                    "seconds": round(time.perf_counter() - start, 2),
                }
                print(json.dumps(run), file=results, flush=True)
                print(json.dumps(run), flush=True)


if __name__ == "__main__":
    main()
