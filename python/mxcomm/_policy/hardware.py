"""Asks the mxcomm command about this rank's hardware, since the library cannot hold the vendors' probes."""

import contextlib
import functools
import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path

import torch

from .._compat import rocm


def describe(device: torch.device) -> str:
    """Returns a topology file of this rank alone, whose bytes leave from this device."""
    place = f"{'hip' if torch.version.hip else 'cuda'}:{device.index}" if device.type == "cuda" else "cpu"
    command = [_command(), "topology", "--json", f"--part={place}"]
    env = rocm.environment() | dict(os.environ)
    # A wedged driver can hang the probe, and the other ranks are waiting.
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", timeout=120, env=env
    )
    if done.returncode:
        raise RuntimeError(
            done.stderr.strip().removeprefix("mxcomm: ") or f"{command} ended with {done.returncode}"
        )
    return done.stdout


describe_once = functools.cache(describe)


def _command() -> str:
    """Prefers the command that came with this package, as its folder need not be on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("mxcomm") or []:
            if file.parts[-2:] == ("bin", "mxcomm") and Path(file.locate()).is_file():
                return str(file.locate())
    if path := shutil.which("mxcomm"):
        return path
    raise RuntimeError("probing the hardware needs the mxcomm command on PATH; `pip install .` installs it")
