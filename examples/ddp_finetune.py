"""Fine-tune a small pretrained language model with DDP and 4-bit gradients.

    pip install transformers
    torchrun --nproc-per-node 2 examples/ddp_finetune.py book.txt

The last tenth of the text is held out. Add --float32 for the same run without compression.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxcomm


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--codec", default="mx4:16")
    parser.add_argument("--feedback", action="store_true", help="use error feedback")
    parser.add_argument("--float32", action="store_true", help="leave DDP's all-reduce as it is")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--batch", type=int, default=2, help="sequences a rank and step")
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    parser.add_argument("--tests", type=int, default=32, help="held-out sequences to score")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def sequences(path: Path, model: str, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the training and the held-out sequences of a text."""
    text = path.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    count = len(tokens) // length
    if count < 10:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and {10 * length} are needed")
    rows = tokens[: count * length].view(count, length)
    return rows[: -(count // 10)], rows[-(count // 10) :]


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: torch.Tensor) -> float:
    """Return the mean loss of rows, of which each rank scores a share."""
    model.eval()
    total = torch.zeros((), device=rows.device)
    for batch in rows[dist.get_rank() :: dist.get_world_size()].split(8):
        if len(batch):
            total += model(batch, labels=batch).loss * len(batch)
    dist.all_reduce(total)
    return total.item() / len(rows)


def main() -> None:
    args = arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(args.seed * dist.get_world_size() + rank)

    train, test = (rows.to(device) for rows in sequences(args.text, args.model, args.length))
    test = test[:: max(1, len(test) // args.tests)][: args.tests]
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model)
    ddp = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    if not args.float32:
        feedback = mxcomm.ErrorFeedback() if args.feedback else None
        mxcomm.ddp.register(ddp, codec=args.codec, feedback=feedback)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=args.lr, fused=True)

    before = held_out_loss(model, test)
    ddp.train()
    for _ in range(args.steps):
        batch = train[torch.randint(len(train), (args.batch,))]
        ddp(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = held_out_loss(model, test)

    if rank == 0:
        print(f"held-out loss {before:.4f} before, {after:.4f} after {args.steps} steps")
        if not args.float32:
            print(mxcomm.stats())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
