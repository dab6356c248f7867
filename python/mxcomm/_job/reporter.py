"""Makes a job's reports: every few minutes, when the script asks, and at the end."""

import contextlib
import logging
import sys
import threading
import time
from typing import Any

from .._observe import text
from . import account
from . import report as reports
from .router import Router
from .store import Account, JobStore

# Each rank looks for a question in the store so often, which in all is at most 1,000 times a second.
_LEAST_PAUSE, _PAUSE_A_RANK = 0.1, 1e-3
_TIME_TO_STOP = 5.0


class Reporter:
    """Lasts as long as one default group. Its thread never touches a GPU."""

    def __init__(self, router: Router, store: JobStore, since: float) -> None:
        """A report that is newer than `since` is another job's."""
        self._router, self._store, self.since = router, store, since
        self._pause = max(_LEAST_PAUSE, _PAUSE_A_RANK * store.size)
        self._stopped, self._saving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="mxcomm reporter", daemon=True)
        self._thread.start()

    def _own(self) -> Account:
        return account.of_rank(self._store.rank, self._router)

    def now(self) -> dict[str, Any]:
        """Returns the report so far. Other ranks need only be alive."""
        return self._build(self._store.ask(self._own, 2 * self._pause), finished=False)

    def _run(self) -> None:
        latest = time.monotonic()
        with contextlib.suppress(RuntimeError):  # The store has gone with a rank or the launcher.
            while not self._stopped.wait(self._pause):
                self._store.answer(self._own)
                options = self._router.options
                if (
                    self._store.rank == 0
                    and options.report
                    and time.monotonic() > latest + options.report_every
                ):
                    latest = time.monotonic()
                    try:
                        self._save(self.now())
                    except OSError as error:
                        logging.getLogger("mxcomm").warning("mxcomm: cannot write the report: %s", error)

    def end(self, well: bool, is_wanted: bool) -> dict[str, Any]:
        """Returns the last report, which rank 0 prints and saves.

        Args:
            well: after a failure the peers may never come, and the GPU may never answer.
            is_wanted: a helper of the job, such as a worker that tokenizes, may form a group of its own.
        """
        self._stopped.set()
        self._thread.join(_TIME_TO_STOP)

        def own() -> Account:
            if well:
                account.fetch(block=True)
            return self._own()

        report = self._build(self._store.collect(own, patient=well), finished=True)
        if self._store.rank == 0 and (is_wanted or self._store.size > 1 or report["traffic"]):
            print(text.render(report), file=sys.stderr, flush=True)
            self._save(report)
        return report

    def _build(self, accounts: list[Account], finished: bool) -> dict[str, Any]:
        return reports.build(accounts, self._store.size, self._router.options, finished)

    def _save(self, report: dict[str, Any]) -> None:
        if (path := self._router.options.report) is None or (
            self._stopped.is_set() and not report["finished"]
        ):
            return
        # An inference server can inherit the options too, and must not replace the trainer's report.
        with self._saving:
            if self._router.steps.count or not path.exists() or path.stat().st_mtime < self.since:
                reports.save(report, path)
                self.since = time.time() + 1e-3
