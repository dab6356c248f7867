"""Long-lived rank processes, and other help for tests."""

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

import pytest
import torch
import torch.distributed as dist

import mxcomm
from mxcomm import _channel, _settings, _stats, _traffic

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
    _settings._current = mxcomm.Settings()
    _stats._tallies.clear()
    _traffic._request = None
    for channel in _channel._channels.values():
        channel._calls.clear()


class Ranks:
    """Processes that form the default group. With "nccl" they all share GPU 0."""

    def __init__(self, size, backend="gloo", timeout=180):
        self._scratch = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, backend, timeout, f"{self._scratch.name}/store")
            process = _context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *args, **kwargs):
        """Calls a module-level function on every rank and returns the results in rank order.

        If a rank raises or dies, all are ended and the test fails.
        """
        results = {}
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


def _serve(pipe, rank, size, backend, timeout, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # NCCL accepts two ranks on one GPU if it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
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
