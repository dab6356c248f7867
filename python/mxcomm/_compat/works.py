"""Works that are written in Python, and how a kernel hands one to PyTorch's dispatcher."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BELOW_OURS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
"""The dispatch keys that follow the one at which our kernels stand."""

# C++ keeps only its half of a Work that was written in Python. Without the other half it would wait for ever.
_awaited_by_cpp: set["Followed"] = set()
_on_its_way = threading.local()


class Followed(dist.Work):
    """Stands for another Work, and calls some functions once that one has been waited for."""

    def __init__(self, work: Any, then: list[Callable[[], None]]) -> None:
        super().__init__()
        self._work, self._then = work, then

    def _finish(self) -> None:
        _awaited_by_cpp.discard(self)
        if getattr(_on_its_way, "work", None) is self:
            _on_its_way.work = None
        while self._then:
            self._then.pop(0)()

    def wait(self, timeout: datetime.timedelta = datetime.timedelta()) -> bool:
        done: bool = self._work.wait(timeout)
        self._finish()
        return done

    def synchronize(self) -> None:
        self._work.synchronize()
        self.is_completed()

    def block_current_stream(self) -> None:
        self._work.block_current_stream()
        self._finish()

    def is_completed(self) -> bool:
        if done := bool(self._work.is_completed()):
            self._finish()
        return done

    def get_future(self) -> Any:
        def finish(done: Any) -> Any:
            value = done.value()
            self._finish()
            return value

        return self._work.get_future().then(finish)

    def get_future_result(self) -> Any:
        return self._work.get_future_result()

    def is_success(self) -> Any:
        return self._work.is_success()

    def exception(self) -> Any:
        return self._work.exception()

    def result(self) -> Any:
        return self._work.result()

    def source_rank(self) -> Any:
        return self._work.source_rank()

    def _source_rank(self) -> Any:
        return self._work._source_rank()

    def _get_duration(self) -> Any:
        return self._work._get_duration()

    def _get_op_type(self) -> Any:
        return self._work._get_op_type()


class Joined(dist.Work):
    """Stands for several Works, which fill these tensors."""

    def __init__(self, works: list[dist.Work], results: list[Tensor]) -> None:
        super().__init__()
        self._works, self._results = works, results

    def wait(self, timeout: datetime.timedelta = datetime.timedelta()) -> bool:
        return all([work.wait(timeout) for work in self._works])

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        for work in self._works:
            work.block_current_stream()

    def is_completed(self) -> bool:
        return all([work.is_completed() for work in self._works])

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        futures, first = [work.get_future() for work in self._works], self._results[0]
        joined: Any = torch.futures.Future(devices=[first.device] if first.is_cuda else None)

        def settle(_: object) -> None:
            try:
                torch.futures.wait_all(futures)  # On a GPU, that orders the current stream behind theirs.
            except Exception as error:
                joined.set_exception(error)
            else:
                joined.set_result(self._results)

        torch.futures.collect_all(futures).add_done_callback(settle)
        return joined


class _Done(dist.Work):
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


DONE = _Done()


def box(work: dist.Work | None, for_python: bool) -> Any:
    """Returns a Work as a kernel must, and keeps it alive for as long as its receiver does not.

    Args:
        for_python: it is on its way to a Python caller, who will hold it or drop it.
    """
    if work is None:
        return DONE.boxed()
    followed = work if isinstance(work, Followed) else Followed(work, [])
    if for_python and not torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
        _on_its_way.work = followed
    else:
        _awaited_by_cpp.add(followed)
    return followed.boxed()


def after_wait(tensor: Tensor, then: Callable[[], None]) -> None:
    """Has a functional collective's wait for this tensor call `then`, after the calls so far have ended."""
    _awaited_by_cpp.add(work := Followed(DONE, [then]))
    torch._C._distributed_c10d._register_work(tensor, work)
