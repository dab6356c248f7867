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
