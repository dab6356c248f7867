"""The `Work` of an asynchronous call."""

import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .queue import Task

Future = torch.futures.Future[list[Tensor]]


class ThreadWork(dist.Work):
    """A call on the group's threads."""

    def __init__(self, results: Sequence[Tensor], task: Task) -> None:
        super().__init__()
        self._results, self._task = list(results), task

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and not self._task.done.wait_for(timeout.total_seconds()):
            raise _WaitTimeout(f"mxcomm: the call has not ended within {timeout}")
        self._task.finish()
        return True

    def is_completed(self) -> bool:
        return self._task.done.is_open

    def is_success(self) -> bool:
        return self._task.error is None

    def exception(self) -> BaseException | None:
        return self._task.error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future:
        future, results, task = _future(self._results[0]), self._results, self._task

        def settle() -> None:
            if isinstance(task.error, Exception):
                future.set_exception(task.error)  # type: ignore[arg-type]
            else:
                future.set_result(results)

        task.when_done(settle)
        return future


class _WaitTimeout(TimeoutError, RuntimeError):
    """PyTorch's own waits raise the second."""


class StreamWork(dist.Work):
    """A call that has been enqueued on a stream; with none, one that has ended."""

    def __init__(self, results: Sequence[Tensor], stream: torch.cuda.Stream | None) -> None:
        super().__init__()
        self._results, self._stream = list(results), stream
        self._end = None if stream is None else stream.record_event()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._end is not None:
            torch.cuda.current_stream(self._results[0].device).wait_event(self._end)
            if timeout:  # With a timeout, NCCL's own wait holds the host too.
                self._end.synchronize()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._end is None or self._end.query()

    def is_success(self) -> bool:
        return True  # What fails later, on the GPU, ends the process.

    def exception(self) -> None:
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future:
        future = _future(self._results[0])
        with torch.cuda.stream(self._stream):  # Its users wait for the stream on which its result is set.
            future.set_result(self._results)
        return future


def _future(dst: Tensor) -> Future:
    return torch.futures.Future(devices=[dst.device] if dst.is_cuda else None)
