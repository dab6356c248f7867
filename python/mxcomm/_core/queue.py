"""Runs a group's calls on its own threads, in the order in which they were made.

A signal then interrupts only the wait for a call, and never the call, in which peers would be stranded.
"""

import contextlib
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

Job = Callable[[Callable[[], None] | None], None]
"""A call. If the next may overlap it, it is given a function with which to say that the ranks have agreed."""


class _Gate:
    """Is a `threading.Event` that costs less, and is opened by one thread only."""

    def __init__(self) -> None:
        self._lock, self.is_open = threading.Lock(), False
        self._lock.acquire()

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._lock.release()

    def wait(self) -> None:
        with self._lock:
            pass

    def wait_for(self, seconds: float) -> bool:
        if self._lock.acquire(timeout=seconds):
            self._lock.release()
        return self.is_open


class Task:
    def __init__(self, job: Job, after: _Gate | None, overlaps: bool) -> None:
        self._job: Job | None = job
        self._after, self.overlaps = after, overlaps
        self.agreed, self.done = _Gate(), _Gate()
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], None]] = []

    def run(self) -> None:
        if self._after is not None:
            self._after.wait()
        try:
            assert self._job is not None
            self._job(self.agreed.open if self.overlaps else None)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the call's buffers.
            self.error = error
        self._job = None  # Freeing a tensor here while the process exits would abort it.
        self.agreed.open()
        self.done.open()
        # One may make a call of its own and wait for it, so it cannot have this thread.
        for callback in self._take_callbacks():
            threading.Thread(target=callback, name="mxcomm callback", daemon=False).start()

    def finish(self) -> None:
        """Waits, and raises the call's error. After a first signal it waits on, as PyTorch's calls do."""
        try:
            self.done.wait()
        except BaseException:
            self.done.wait()
            raise
        if self.error is not None:
            raise self.error

    def when_done(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.done.is_open:
            for callback in self._take_callbacks():
                callback()

    def _take_callbacks(self) -> Iterator[Callable[[], None]]:
        with contextlib.suppress(IndexError):  # Two threads may be taking them.
            while True:
                yield self._callbacks.pop()


class Queue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: dict[int, queue.SimpleQueue[Task | None]] = {}
        # Of each lane's last task: whether it overlaps, and its two gates.
        # The task's error could hold the caller's frames, and so its tensors.
        self._latest: dict[int, tuple[bool, _Gate, _Gate]] = {}
        self._lane = 0

    def run(self, job: Job) -> None:
        """Runs a job so brief that waking a thread would take as long: here, unless another is ahead."""
        with self._lock:
            if not self._latest or all(done.is_open for _, _, done in self._latest.values()):
                self._latest.clear()
                return job(None)
        self.submit(job, overlaps=False).finish()

    def submit(self, job: Job, overlaps: bool) -> Task:
        """A job that `overlaps` may start once the ranks have agreed on the last one, if that does too.

        With one thread the link would idle between calls, while ranks agree and the ends are coded.
        """
        with self._lock:
            lane = 1 - self._lane if overlaps else 0
            after = None
            if 1 - lane in self._latest:
                other_overlaps, agreed, done = self._latest[1 - lane]
                after = agreed if overlaps and other_overlaps else done
            self._thread(lane).put(task := Task(job, after, overlaps))
            self._latest[lane], self._lane = (overlaps, task.agreed, task.done), lane
        return task

    def pending(self) -> Callable[[], None]:
        """Returns a wait for the jobs that have been submitted so far."""
        gates = [done for _, _, done in list(self._latest.values())]

        def wait() -> None:
            for gate in gates:
                gate.wait()

        return wait

    def _thread(self, lane: int) -> "queue.SimpleQueue[Task | None]":
        if lane not in self._lanes:
            tasks = self._lanes.setdefault(lane, queue.SimpleQueue())
            # An executor's thread is joined at exit, so a failed rank would wait for its peers.
            threading.Thread(target=_serve, args=[tasks], name="mxcomm", daemon=True).start()
            weakref.finalize(self, tasks.put, None).atexit = False
        return self._lanes[lane]


def _serve(tasks: queue.SimpleQueue[Task | None]) -> None:
    while task := tasks.get():
        task.run()
        del task
