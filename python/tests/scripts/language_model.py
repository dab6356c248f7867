"""Fine-tunes a language model with a framework: language_model.py FRAMEWORK MODEL STEPS FOLDER"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

framework, name, steps, folder = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokens = transformers.AutoTokenizer.from_pretrained(name)(Path(argparse.__file__).read_text()[:30000])[
    "input_ids"
]
rows = [
    {"input_ids": row, "labels": row} for row in torch.tensor(tokens[: len(tokens) // 32 * 32]).view(-1, 32)
]
rate = 0.1 / model.config.n_embd


def with_trainer(**more):
    settings = {"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": rate, "use_cpu": True}
    settings |= {
        "save_steps": steps,
        "disable_tqdm": True,
        "ddp_backend": "gloo",
        "lr_scheduler_type": "constant",
    }
    transformers.Trainer(
        model, transformers.TrainingArguments(folder, **(settings | more)), train_dataset=rows
    ).train()


def with_deepspeed():
    import deepspeed

    # This all-reduce through shared memory serves only inference, and would be compiled at the start.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    with_trainer(deepspeed={"train_batch_size": "auto", "zero_optimization": zero}, use_cpu=False)


def with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    parts = model, torch.optim.AdamW(model.parameters(), rate), torch.utils.data.DataLoader(rows, 1)
    wrapped, optimizer, loader = accelerator.prepare(*parts)
    for _, batch in zip(range(2 * steps), loader, strict=False):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()


def with_lightning():
    import lightning

    class Tuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), rate)

    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=steps, default_root_dir=folder, **settings)
    trainer.fit(Tuning(), torch.utils.data.DataLoader(rows, 2))


@torch.no_grad()
def measure():
    batch = torch.stack([row["input_ids"] for row in rows[-16:]])
    return model.eval()(batch, labels=batch).loss.item()


before = measure()
globals()[f"with_{framework}"]()
print(f"loss {before:.4f} to {measure():.4f},")
