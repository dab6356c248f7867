"""Trains a byte-level GPT on a text file once for each codec and seed, and records the validation loss.

    python benchmarks/train_gpt.py TEXT RESULTS.jsonl [--codecs none rot2+feedback mx4:16/int8:128]
    python benchmarks/train_chart.py RESULTS.jsonl CHART.svg [--curves]

One GPU stands for four hosts. Each has a batch of its own, and their gradients are averaged with
the roundings of the DDP hook. A codec after a slash rounds the weights that the hosts compute with, as
FSDP's all-gather does; the optimizer and the validation keep the exact ones. Runs with the same seed start
from the same weights and see the same batches.
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mxcomm

HOSTS, BATCH, CONTEXT = 4, 8, 256  # BATCH is each host's
VOCABULARY, HEAD_WIDTH, WARMUP_STEPS = 256, 64, 100
HELD_OUT = 4096  # windows of CONTEXT bytes
CODECS, FEEDBACK = ["mx4:16", "rot4", "rot3", "rot2"], "+feedback"

# All parameters lie in one vector. Each is whole groups long, so each starts a new group, as in the hook.
GROUP = 128


class Gpt(NamedTuple):
    layers: int
    width: int  # a multiple of GROUP
    peak_rate: float

    @property
    def shapes(self) -> list[tuple[int, int]]:
        w = self.width
        block = [(1, w), (w, 3 * w), (w, w), (1, w), (w, 4 * w), (4 * w, w)]
        return [(VOCABULARY, w), (CONTEXT, w), *block * self.layers, (1, w), (w, VOCABULARY)]

    @property
    def sizes(self) -> list[int]:
        return [rows * cols for rows, cols in self.shapes]

    def initial(self) -> Tensor:
        return torch.cat([torch.randn(rows * cols) * (0.02 if rows > 1 else 0) for rows, cols in self.shapes])


GPTS = {"11M": Gpt(6, 384, 1e-3), "101M": Gpt(8, 1024, 4e-4)}


class Scheme(NamedTuple):
    """What a run rounds."""

    gradients: str
    feedback: bool
    weights: str

    @staticmethod
    def parse(name: str) -> "Scheme":
        gradients, _, weights = name.partition("/")
        return Scheme(gradients.removesuffix(FEEDBACK), gradients.endswith(FEEDBACK), weights or "none")


def host_losses(gpt: Gpt, weights: Tensor, windows: Tensor) -> Tensor:
    """Returns each host's mean loss, from its row of the weights and its BATCH windows."""
    parts = (
        part.view(HOSTS, *shape) for part, shape in zip(weights.split(gpt.sizes, 1), gpt.shapes, strict=True)
    )

    def norm(x: Tensor) -> Tensor:
        gain: Tensor = 1 + next(parts)
        return F.layer_norm(x, (gpt.width,)) * gain

    windows = windows.view(HOSTS, BATCH, CONTEXT + 1).long()
    inputs, targets = windows[..., :-1].flatten(1), windows[..., 1:].flatten()
    with torch.autocast(weights.device.type, torch.bfloat16, cache_enabled=False):
        x = F.one_hot(inputs, VOCABULARY).bfloat16() @ next(parts) + next(parts).repeat(1, BATCH, 1)
        for _ in range(gpt.layers):
            heads = (norm(x) @ next(parts)).view(HOSTS * BATCH, CONTEXT, -1, HEAD_WIDTH)
            query, key, value = (part.transpose(1, 2) for part in heads.chunk(3, 2))
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + attended.transpose(1, 2).reshape(x.shape) @ next(parts)
            x = x + F.gelu(norm(x) @ next(parts)) @ next(parts)
        logits = norm(x) @ next(parts)
    return F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none").view(HOSTS, -1).mean(1)


def rounded(values: Tensor, codec: str) -> Tensor:
    return mxcomm.decode(mxcomm.encode(values, codec), codec, values.shape)


def gathered(gpt: Gpt, weights: Tensor, codec: str) -> Tensor:
    """Rounds each host's shard of each matrix as one row. A norm's gains stay exact."""
    parts = zip(weights.split(gpt.sizes), gpt.shapes, strict=True)
    return torch.cat(
        [rounded(part.view(HOSTS, -1), codec).view(-1) if rows > 1 else part for part, (rows, _) in parts]
    )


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


def learning_rate(gpt: Gpt, step: int, steps: int) -> float:
    """Warms up, and falls along a cosine to a tenth of the peak."""
    return (
        gpt.peak_rate * min(1, (step + 1) / WARMUP_STEPS) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
    )


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """Takes the step once, which loads its kernels, and returns a CUDA graph's replay of it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def train(
    gpt: Gpt, windows: Tensor, held_out: Tensor, scheme: Scheme, seed: int, steps: int, every: int
) -> dict[int, float]:
    """Takes so many steps of AdamW, and returns the validation loss by step. No window is seen twice."""
    torch.manual_seed(seed)
    weights = gpt.initial().cuda()
    batches = windows[torch.randperm(len(windows))[: steps * HOSTS * BATCH]].split(HOSTS * BATCH)
    batch, rate = batches[0].clone(), torch.tensor(learning_rate(gpt, 0, steps), device="cuda")
    optimizer = torch.optim.AdamW([weights], rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=True)
    residuals = weights.new_zeros(HOSTS, len(weights)) if scheme.feedback else None

    def step() -> None:
        seen = weights if scheme.weights == "none" else gathered(gpt, weights, scheme.weights)
        replicas = seen.expand(HOSTS, -1).requires_grad_()
        (gradients,) = torch.autograd.grad(host_losses(gpt, replicas, batch).sum(), replicas)
        if residuals is None:
            weights.grad = average(gradients, scheme.gradients)
        else:
            weights.grad = average_with_feedback(gradients, scheme.gradients, residuals)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    replay, curve = graphed(step), {}
    for index in range(1, steps):
        if index % every == 0:
            curve[index] = validation_loss(gpt, weights, held_out)
        batch.copy_(batches[index])
        rate.fill_(learning_rate(gpt, index, steps))
        replay()
    return curve | {steps: validation_loss(gpt, weights, held_out)}


def validation_loss(gpt: Gpt, weights: Tensor, windows: Tensor) -> float:
    losses = [host_losses(gpt, weights.expand(HOSTS, -1), batch) for batch in windows.split(HOSTS * BATCH)]
    return torch.cat(losses).mean().item()


def shuffled_windows(text: bytes) -> Tensor:
    """Cuts the text into rows of CONTEXT + 1 bytes that do not overlap, in a fixed random order."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=Path, help="gets a line of JSON as each run ends")
    parser.add_argument("--size", choices=GPTS, default="11M")
    parser.add_argument("--validate-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--codecs",
        nargs="+",
        default=["none", *(codec + option for option in ("", FEEDBACK) for codec in CODECS)],
        help=f"groups of up to {GROUP} values; {FEEDBACK} adds error feedback, and /CODEC rounds weights",
    )
    args = parser.parse_args()
    if min(args.steps, args.validate_every) < 1:
        parser.error("--steps and --validate-every must be at least 1")
    gpt = GPTS[args.size]
    schemes = {name: Scheme.parse(name) for name in args.codecs}
    try:
        text = args.text.read_bytes()
        gradient = torch.zeros(sum(gpt.sizes))
        encoded = {name: len(mxcomm.encode(gradient, scheme.gradients)) for name, scheme in schemes.items()}
        for scheme in schemes.values():
            gathered(gpt, gradient, scheme.weights)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(text) < (needed := (HELD_OUT + args.steps * HOSTS * BATCH) * (CONTEXT + 1)):
        parser.error(f"{args.steps} steps need {needed:,} bytes of text, and {args.text} has {len(text):,}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    windows = shuffled_windows(text).cuda()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sum(gpt.sizes):,} parameters")
    with args.results.open("w") as results:
        for seed in args.seeds:
            for name, scheme in schemes.items():
                start = time.perf_counter()
                curve = train(
                    gpt, windows[HELD_OUT:], windows[:HELD_OUT], scheme, seed, args.steps, args.validate_every
                )
                run = {
                    "codec": name,
                    "seed": seed,
                    "steps": args.steps,
                    "bits": 8 * encoded[name] / sum(gpt.sizes),
                    "bytes_a_host": args.steps * encoded[name] * 2 * (HOSTS - 1) // HOSTS,
                    "loss": curve[args.steps],
                    "curve": list(curve.items()),
                    "seconds": round(time.perf_counter() - start, 2),
                }
                print(json.dumps(run), file=results, flush=True)
                print(json.dumps(run), flush=True)


if __name__ == "__main__":
    main()
