"""Follows a job's default group and its steps, and tells the trial, the measurements and the reporter."""

import atexit
import copy
import logging
import multiprocessing.util
import os
import sys
import time
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat import groups, pytorch, reasons
from .._core import group
from .._observe import opening
from .._policy import targets
from . import account
from . import report as reports
from .options import Options
from .reporter import Reporter
from .roll import Attendance
from .router import Router
from .store import JobStore
from .trial import Trial

# How long the ranks of a new default group wait for each other, in seconds. If they give up, its collectives
# get further chances. Its sends and a trial get none, and wait as long as a slow start can take.
_HAVING_MET, _STARTING, _WITH_ONE_CHANCE = 5.0, 10.0, 120.0


class Job:
    def __init__(self, router: Router, inherited: bool) -> None:
        self.router, self.inherited = router, inherited
        self._process, self._started = 0, time.time()
        self._reporter: Reporter | None = None
        self._last_report: dict[str, Any] | None = None
        register_optimizer_step_post_hook(self._stepped)
        atexit.register(self._exit)

    @pytorch.not_compiled
    def _stepped(self, optimizer: object, *_: object) -> None:
        router = self.router
        steps, trial, observer = router.steps, router.trial, router.meter.observer
        if self._process != os.getpid() or not steps.ends_step(optimizer):
            return
        router.gradient_errors.end_step(steps.count)
        if trial is None:
            steps.end(not router.options.observe, None)
        else:
            steps.end(trial.is_compressing, trial.timer())
            trial.step_ended()
        if observer is not None:
            observer.step_ended(steps.count, steps.gpu)
        account.fetch(block=False)

    def adopt(self, options: Options) -> None:
        self.router.adopt(options)
        if self.router.store is not None:
            self._compare_options("of the script")
            self._start_trial("of the script")

    def _compare_options(self, occasion: str) -> None:
        options, store = self.router.options, self.router.store
        assert store is not None
        store.compare(occasion, options.shared())
        if options.rounds_weights() and store.rank == 0:
            warning = targets.rounded_weights(options.codec(targets.WEIGHTS))
            logging.getLogger("mxcomm").warning("mxcomm: %s", warning)

    def _start_trial(self, occasion: str) -> None:
        router, options = self.router, self.router.options
        router.trial = None
        if options.trial_steps and not router.attendance.whole_job:
            router.note(f"there is no trial, and the job stays stock, because {reasons.ABSENT}")
        elif options.trial_steps and router.store is not None:
            keys = dist.PrefixStore(f"trial {occasion}", router.store.of_attempt())
            router.trial = Trial(keys, options.trial_steps, router.steps, options.rounds, self._announce)

    def _announce(self) -> None:
        """It does not wait for the other ranks' figures, so the error is that of this rank's shards."""
        if (store := self.router.store) is not None and store.rank == 0:
            report = reports.build([account.of_rank(0, self.router)], store.size, self.router.options, False)
            print(opening.verdict(report), file=sys.stderr, flush=True)

    def changed(self, world: groups.World | None) -> None:
        router = self.router
        if self._reporter is not None and self._process == os.getpid():
            # It reports now, since a launcher such as Ray's kills a rank that has ended its group.
            reporter, self._reporter = self._reporter, None
            well = sys.exc_info()[0] is None and not hasattr(sys, "last_value")
            self._last_report = reporter.end(well, is_wanted=not self.inherited)
            self._started = reporter.since
        router.store, router.attendance, router.trial, self._reporter = None, Attendance(None, 0), None, None
        if world is None:
            return
        if self._process != os.getpid():  # A rank that multiprocessing has forked runs nothing of atexit's.
            multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        self._process, router.store = os.getpid(), JobStore(world)
        self._reporter = Reporter(router, router.store, self._started)
        self._compare_options("at the start")
        has_one_chance = router.options.codecs_of_sends() or router.options.trial_steps
        patience = _WITH_ONE_CHANCE if has_one_chance else _STARTING
        router.attendance = Attendance(world, _HAVING_MET if world.has_met else patience)
        self._start_trial("at the start")

    def report(self) -> dict[str, Any]:
        if self._reporter is not None:
            account.fetch(block=False)
            return self._reporter.now()
        if self._last_report is None:
            raise RuntimeError("mxcomm: there is no report before torch.distributed.init_process_group")
        return copy.deepcopy(self._last_report)

    def _exit(self) -> None:
        if os.getpid() != self._process:
            return
        # Unless the script has failed, calls that nobody waited for end first, as they would without us.
        if not hasattr(sys, "last_value"):
            group.finish_all()
        self.router.meter.finish()
        self.changed(None)
