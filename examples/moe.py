"""Trains a small mixture of experts, one expert a rank, whose tokens travel compressed.

    torchrun --standalone --nproc-per-node 2 examples/moe.py [--codec e4m3fn:128]

The lines to copy are the two calls of `mxcomm.all_to_all`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mxcomm

WIDTH = 128
CLASSES = 8
TOKENS = 512  # a rank


class Experts(nn.Module):
    """Sends each token to the rank whose expert the router picks, and brings the answer back."""

    def __init__(self, codec: str) -> None:
        super().__init__()
        self.codec = codec
        self.router = nn.Linear(WIDTH, dist.get_world_size())
        self.expert = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        weight, choice = self.router(tokens).softmax(1).max(1)
        order = choice.argsort(stable=True)
        leaving = choice.bincount(minlength=dist.get_world_size())
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving)
        send, receive = leaving.tolist(), arriving.tolist()

        guests = mxcomm.all_to_all(tokens[order], receive, send, codec=self.codec)
        answers = mxcomm.all_to_all(self.expert(guests), send, receive, codec=self.codec)
        return weight[:, None] * answers[order.argsort()]


def train(codec: str, steps: int, device: torch.device) -> list[float]:
    """Learns to imitate a random network, and returns each step's loss."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, CLASSES, bias=False)).to(device)
    # With no path around the experts, all that the model learns passes through the codec.
    model = nn.Sequential(nn.Linear(16, WIDTH), Experts(codec), nn.Linear(WIDTH, CLASSES)).to(device)
    shared = [parameter for name, parameter in model.named_parameters() if ".expert." not in name]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        inputs = torch.randn(TOKENS, 16, device=device)
        loss = nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        for parameter in shared:
            dist.all_reduce(parameter.grad)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--codec", default="mx4:8")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")

    losses = train(args.codec, args.steps, device)
    if dist.get_rank() == 0:
        for step in range(0, args.steps, max(args.steps // 5, 1)):
            print(f"step {step}: loss {losses[step]:.3f}")
        print(mxcomm.stats())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
