"""Runs one group's CPU exchanges one at a time, in the order of the calls."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent import futures

from ._agreement import MismatchError


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._last: futures.Future[None] | None = None
        self._failure: BaseException | None = None

    def run(self, job: Callable[[], None]) -> None:
        """Runs a job in the caller's thread, after those submitted earlier."""
        with self._lock:
            if self._last is not None:
                futures.wait([self._last])
                self._last = None
            self._attempt(job)

    def submit(self, job: Callable[[], None]) -> futures.Future[None]:
        """Runs a job in the background."""
        future: futures.Future[None] = futures.Future()

        def task() -> None:
            try:
                self._attempt(job)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        with self._lock:
            if self._tasks is None:
                self._tasks = queue.SimpleQueue()
                # An executor's thread is joined at exit, so a failed rank would wait for its peers.
                threading.Thread(target=_serve, args=[self._tasks], name="mxcomm", daemon=True).start()
                weakref.finalize(self, self._tasks.put, None).atexit = False
            self._tasks.put(task)
            self._last = future
        return future

    def _attempt(self, job: Callable[[], None]) -> None:
        if self._failure is not None:
            raise RuntimeError("mxcomm: an earlier exchange on this process group failed") from self._failure
        try:
            job()
        except MismatchError:
            raise  # All ranks stopped at the same point, with nothing in flight.
        except BaseException as error:
            # Its messages could be taken for a later call's. The traceback also keeps their buffers alive.
            self._failure = error
            raise


def _serve(tasks: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while task := tasks.get():
        task()
        del task
