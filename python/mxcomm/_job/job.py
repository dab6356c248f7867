"""Follows the default group, at whose end rank 0 collects the ranks' accounts and reports."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat import groups, pytorch
from .._core import group
from .._observe import text
from .._policy import targets
from . import account
from . import report as reports
from .options import Options
from .roll import Attendance
from .router import Router
from .store import Account, JobStore

# How long the ranks of a new default group wait for each other, in seconds. If they give up, its collectives
# get further chances. Its sends get none, so for those they wait as long as a slow start can take.
_HAVING_MET, _STARTING, _FOR_SENDS = 5.0, 10.0, 120.0


class Job:
    def __init__(self, router: Router, inherited: bool) -> None:
        self.router, self.inherited = router, inherited
        self.has_formed_group = self._has_trained = False
        self._process, self._started = 0, time.time()
        register_optimizer_step_post_hook(self._stepped)
        atexit.register(self._exit)

    @pytorch.not_compiled
    def _stepped(self, *_: object) -> None:
        self._has_trained = True

    def adopt(self, options: Options) -> None:
        self.router.adopt(options)
        if self.router.store is not None:
            self._begin_with_options("of the script")

    def _begin_with_options(self, occasion: str) -> None:
        options, store = self.router.options, self.router.store
        assert store is not None
        store.compare(occasion, options.shared())
        if options.rounds_weights() and store.rank == 0:
            warning = targets.rounded_weights(options.codec(targets.WEIGHTS))
            logging.getLogger("mxcomm").warning("mxcomm: %s", warning)

    def changed(self, world: groups.World | None) -> None:
        router = self.router
        if router.store is not None and self._process == os.getpid():
            self._end(router.store)
        router.store, router.attendance = None, Attendance(None, 0)
        if world is None:
            return
        if self._process != os.getpid():  # A rank that multiprocessing has forked runs nothing of atexit's.
            multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        self._process, self.has_formed_group, router.store = os.getpid(), True, JobStore(world)
        self._begin_with_options("at the start")
        patience = _FOR_SENDS if router.options.codecs_of_sends() else _STARTING
        router.attendance = Attendance(world, _HAVING_MET if world.has_met else patience)

    def _exit(self) -> None:
        if os.getpid() != self._process:
            return
        # Unless the script has failed, calls that nobody waited for end first, as they would without us.
        if not hasattr(sys, "last_value"):
            group.finish_all()
        self.router.meter.finish()
        self.changed(None)

    def _end(self, store: JobStore) -> None:
        """Reports now, since a launcher such as Ray's kills a rank that has ended its group."""
        # After a failure the peers may never come, and the GPU may never answer.
        well = sys.exc_info()[0] is None and not hasattr(sys, "last_value")
        accounts = store.collect(lambda: account.of_rank(store.rank, self.router, well), patient=well)
        # A helper of the job, such as a worker that tokenizes, may form a group that carries nothing.
        if accounts and (store.size > 1 or accounts[0]["rows"] or not self.inherited):
            self._report(accounts, store.size)

    def _report(self, accounts: list[Account], ranks: int) -> None:
        chosen = self.router.options
        report = reports.build(accounts, ranks, chosen.observe, chosen.compress, chosen.exact)
        print(text.render(report), file=sys.stderr, flush=True)
        if (path := chosen.report) is None:
            return
        # An inference server can inherit the options too, and must not replace the trainer's report.
        if self._has_trained or not path.exists() or path.stat().st_mtime < self._started:
            reports.save(report, path)
            self._started = time.time() + 1e-3
