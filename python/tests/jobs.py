"""Runs whole jobs, whose ranks start as under torchrun but fork from a process that has imported torch."""

import atexit
import json
import multiprocessing.connection
import os
import re
import runpy
import socket
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from support import ROOT, _context

SCRIPTS = Path(__file__).with_name("scripts")
PARALLEL = ROOT / "examples/parallel.py"
IMPORTS = "import os, sys, time, torch, torch.distributed as dist\nfrom torch import nn\n"


class Ended(NamedTuple):
    codes: list
    outputs: list
    report: dict | None

    def with_report(self, path):
        return self._replace(report=json.loads(path.read_text()))

    def rows(self, **fields):
        return [row for row in self.report["traffic"] if fields.items() <= row.items()]

    def row(self, **fields):
        (row,) = self.rows(**fields)
        return row

    def compressed(self):
        return {(row["target"], row["call"], row["codec"]) for row in self.rows(reason="")}

    def find(self, pattern):
        return re.search(pattern, self.outputs[0]).group(1)


def saving(row):
    return (row["stock_inside"] + row["stock_between"]) / (row["sent_inside"] + row["sent_between"])


def run(*program, options=(), ranks=2, env=lambda rank: {}, fails=False):
    """Runs a script under mxcomm with these options, or by itself if they are None.

    With a function for `options`, each rank has its own.
    """
    # As under torchrun, the launcher has the store.
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as scratch:
        port, report = listener.getsockname()[1], Path(scratch, "report.json")
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
        processes = []
        for rank in range(ranks):
            own = options(rank) if callable(options) else options
            words = [str(word) for word in ([] if own is None else ["--report", report, *own]) + [*program]]
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            arguments = own is not None, words, place | {"MASTER_PORT": port} | env(rank), f"{scratch}/{rank}"
            processes.append(_context.Process(target=_rank, args=arguments))
            processes[-1].start()
        deadline = time.monotonic() + 600
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
                break
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 3)
        for process in processes:
            process.kill()
            process.join()
        del store
        outputs = [Path(scratch, str(rank)).read_text() for rank in range(ranks)]
        codes = [process.exitcode for process in processes]
        assert any(codes) == fails, "\n".join(outputs)
        return Ended(codes, outputs, json.loads(report.read_text()) if report.exists() else None)


def run_text(text, *arguments, **options):
    """Is `run` for a short script, which starts with the usual imports."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(IMPORTS + textwrap.dedent(text))
        return run(script, *arguments, **options)


def on_one_gpu(rank):
    """NCCL accepts two ranks on one GPU if it takes them for different hosts."""
    alone = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
    return alone | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


def two_hosts(rank):
    return {"MXCOMM_DOMAIN": f"host{rank // 2}"}


def _rank(under_mxcomm, words, env, log):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update({name: str(value) for name, value in env.items()})
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms("NCCL_HOSTID" in env, warn_only=True)
    sys.argv = ["mxcomm"] * under_mxcomm + words
    if under_mxcomm:
        runpy.run_module("mxcomm", run_name="__main__")
    else:
        runpy.run_path(words[0], run_name="__main__")
    atexit._run_exitfuncs()  # A forked process would not.
