"""Trains a step under a launcher that starts the ranks itself: launched.py LAUNCHER"""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn


def train():
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(4, 256)).sum().backward()
    optimizer.step()


def rank_of(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train()


def server(rank, store):
    """Has the trainer's environment and a group of its own, and ends later."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    deadline = time.monotonic() + 120
    while not os.path.exists("r.json") and time.monotonic() < deadline:
        time.sleep(0.05)
    dist.destroy_process_group()


def with_spawn():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_of, [f"{folder}/store"], 2)


def with_fork_and_a_server():
    with tempfile.TemporaryDirectory() as folder:
        start = torch.multiprocessing.start_processes
        servers = start(server, [f"{folder}/servers"], 2, join=False, start_method="fork")
        start(rank_of, [f"{folder}/store"], 2, start_method="fork")
        while not servers.join():
            pass


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(256, 256)

        def training_step(self, batch):
            return self.linear(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 256), 2))


def with_ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
    place = RunConfig(storage_path=os.getcwd())
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=place).fit()


def with_environment():
    """The launcher has set each rank's variables."""
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()


def main():
    globals()[f"with_{sys.argv[-1]}"]()


if __name__ == "__main__":
    main()
