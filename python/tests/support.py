"""Long-lived rank processes, and other help for tests."""

import contextlib
import datetime
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mxcomm
from mxcomm._compat import groups, nccl, timeouts
from mxcomm._core import group
from mxcomm._links.backend import BackendLink
from mxcomm._links.gloo import GlooLink
from mxcomm._observe import ledger, traffic
from mxcomm._policy import settings

ROOT = Path(__file__).parents[2]

# Ranks fork from a server that has imported torch once, and has not loaded the library.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def lacking(what):
    """Skips the test for want of a tool or package, or fails it under MXCOMM_TEST_STRICT=1."""
    if os.environ.get("MXCOMM_TEST_STRICT") == "1":
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def need_module(name):
    if importlib.util.find_spec(name) is None:
        lacking(f"the package {name}")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def round_trip(tensor, codec):
    return mxcomm.decode(mxcomm.encode(tensor, codec), codec, tensor.shape, tensor.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def reset():
    """Restores the settings, statistics and call counts of a fresh process."""
    settings._current = mxcomm.Settings()
    settings.version += 1
    ledger.rows.clear()
    settings.statements = 0
    traffic.request = None
    forget()


def forget():
    """Drops what the groups have counted, planned and resolved."""
    for each in group._groups.values():
        each.resolver = None
        each._links.pop("backend", None)
        for kept in (
            each._counts,
            each.calls,
            each.kinds,
            each.policies,
            each.domains,
            each.gpu_peers,
            each.bases,
        ):
            kept.clear()


@contextlib.contextmanager
def route(collectives, chunk=4096):
    """Makes chunks short, and sends CPU tensors over gloo, or with `collectives` as GPU tensors go.

    The inner groups are then gloo's.
    """
    link, is_nccl = group.Group.link, nccl.is_nccl

    def chosen(self, device):
        if not collectives or device.type != "cpu" or groups.abilities(self.process_group, device).fake:
            return getattr(found := link(self, device), "gloo", found)
        able = groups.Abilities(tagged=False, batches=False, fake=False)
        if "backend" not in self._links:  # The group then ends it as it does its own.
            groups.watch_ends(group._end)
            self._links["backend"] = BackendLink(self.process_group, device, able)
        return self._links["backend"]

    def connect(parent, device, store, members, name):
        timeout = timeouts.getter(parent, device)()
        return dist.ProcessGroupGloo(store, members.index(parent.rank()), len(members), timeout)

    def short(kind):
        return kind.rounds._replace(
            min_chunk=chunk, max_chunk=chunk, pair_chunk=0, ahead=min(kind.rounds.ahead, 2)
        )

    forget()
    with (
        mock.patch.object(group.Group, "link", chosen),
        mock.patch.object(group.Group, "share_memory"),
        mock.patch.object(nccl, "is_nccl", lambda group, device: is_nccl(group, device) or collectives),
        mock.patch.object(nccl, "connect", connect if collectives else nccl.connect),
        mock.patch.multiple(GlooLink, rounds=short(GlooLink), widening=1),
        mock.patch.object(BackendLink, "rounds", short(BackendLink)),
    ):
        yield
    forget()


class Ranks:
    """Processes that form the default group. With "nccl" they all share GPU 0.

    The ranks that are `apart` stay out of shared memory. Of three that is the last, so that tests on
    three ranks take both gloo and shared memory, as between hosts.
    """

    def __init__(self, size, backend="gloo", timeout=180, apart=None, env=()):
        apart = ([2] if size == 3 and backend == "gloo" else []) if apart is None else apart
        self._scratch = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            own = dict(env) | ({"MXCOMM_ROUTE": "network"} if rank in apart else {})
            arguments = (theirs, rank, size, backend, timeout, f"{self._scratch.name}/store", own)
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *args, without=None, **kwargs):
        """Calls a module-level function on every rank and returns the results in rank order.

        If a rank raises or dies, all are ended and the test fails. The rank `without` need not answer.
        """
        results = {} if without is None else {self._pipes[without]: None}
        deadline = time.monotonic() + 900
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {self._pipes.index(pipe)}: {failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes = []
        self._scratch.cleanup()


def on_new_ranks(size, function, *args, backend="gloo"):
    """Is `Ranks.run` for a function that changes its process for good, as `mxcomm.install` does."""
    with contextlib.closing(Ranks(size, backend)) as job:
        return job.run(function, *args)


def relative_error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


def _serve(pipe, rank, size, backend, timeout, store, env):
    os.environ.update(env)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["LOCAL_RANK"] = "0" if backend.startswith("nccl") else str(rank)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # NCCL accepts two ranks on one GPU if it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"  # Or its watchdog ends a rank that expects an error.
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=timeout), size, rank)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            reset()
            answer = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)
