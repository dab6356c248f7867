"""Says whether the network of a GPU's host is too fast for a codec to pay, by its topology alone."""

import functools
import json
import os
import subprocess

import torch

from . import hardware

# With this much for each GPU, docs/performance.md gives a reduction 1.0 to 1.3 times the speed of bfloat16.
_FAST = 400e9 / 8


@functools.cache
def is_fast(device: torch.device) -> bool:
    """A host that cannot be probed is not known to be."""
    over_sockets = os.environ.get("NCCL_NET", "").strip().lower() == "socket"
    if device.type != "cuda" or over_sockets or os.environ.get("NCCL_IB_DISABLE", "").strip() == "1":
        return False
    try:
        return bandwidth_of_a_gpu(hardware.describe_once(device)) >= _FAST
    except (OSError, RuntimeError, subprocess.TimeoutExpired):
        return False


def bandwidth_of_a_gpu(topology: str) -> float:
    """Shares a host's fastest RDMA ports among all its GPUs, also those that this job does not see.

    Slower ports are taken to be for storage. Sockets never reach the speed of such a port.
    """
    found = json.loads(topology)
    ports = [nic["bandwidth"] for nic in found["hosts"][0].get("nics", ()) if nic.get("rdma")]
    gpus = {device.get("pci") or index for index, device in enumerate(found["devices"] or ())}
    return float(max(ports) * ports.count(max(ports)) / len(gpus)) if ports and gpus else 0.0
