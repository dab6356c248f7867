"""Answers the library's questions, as it resolves `auto` and `fp8` or finds a process group's domains."""

import hashlib
import json
import logging
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._compat import groups
from .._native.choices import Resolver

_log = logging.getLogger("mxcomm")


def resolver(group: dist.ProcessGroup) -> Resolver:
    """Gives each group that is not the whole job a plan file of its own, beside the job's."""
    name, ranks = os.environ.get("MXCOMM_AUTO_PLAN", ""), groups.global_ranks(group)
    if name and ranks is not None and ranks != list(range(dist.get_world_size())):
        path, digest = Path(name), hashlib.sha256(str(ranks).encode()).hexdigest()[:8]
        name = str(path.parent / f"{path.stem}-ranks-{digest}{path.suffix}")
    return Resolver(os.fsencode(name))


class Answers(NamedTuple):
    sends_from: torch.device
    share: Callable[[bytes], list[bytes]]
    """Returns every rank's bytes."""
    swap: Callable[[list[int]], None]
    """Exchanges so many bytes with each rank."""
    describe: Callable[[torch.device], str]
    level: int = logging.INFO

    def give(self, question: str, text: str) -> str:
        if question == "share":
            return f"[{b','.join(self.share(text.encode())).decode()}]"
        if question == "describe":
            try:
                return self.describe(self.sends_from)
            except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
                return f"!{error}"
        if question == "exchange":
            self.swap([4 * values for values in json.loads(text)])
        else:
            _log.log(self.level, "%s", text)
        return ""
