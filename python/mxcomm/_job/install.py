"""Puts a process's collectives under mxcomm, and reports on them when it ends."""

import atexit
import logging
import os
import sys
from collections.abc import Iterable, Mapping

from .._compat import groups, tap
from .._core import group
from .._observe import text
from .._policy import settings, targets
from . import account, frameworks, options
from . import report as reports
from .options import Options
from .router import Router
from .store import Account, JobStore
from .undeclared import Undeclared

_installed: Options | None = None


def install(
    compress: Mapping[str, str] | None = None,
    observe: bool = False,
    report: str | os.PathLike[str] | None = None,
    *,
    exact: Iterable[str] = (),
    min_bytes: int | None = None,
    cache: int | str | None = None,
    cache_device: str | None = None,
) -> None:
    """Compresses a job's traffic, as `python -m mxcomm` does. Call it on every rank, before making the model.

    $MXCOMM_OPTIONS gives the options that the arguments leave open. Rank 0 prints a report at exit.

    Args:
        compress: a codec for each target: "gradients", "weights", "embeddings", "all_to_all",
            "broadcasts", or the name of a mesh dimension. By default gradients and embeddings are rounded,
            and weights take the lossless "delta"; "none" leaves a target to PyTorch.
        observe: change nothing, and report what would pay.
        report: a .json or .html file for the report.
        exact: patterns of the names of parameters that pass through no codec.
        min_bytes: a smaller reduction, gather or send is exact. The default is 64 KiB.
        cache: with `cache_device`, the memory for the bases of delta, as in `configure`.
    """
    global _installed
    chosen = options.resolve(compress, observe, report, exact, min_bytes, cache, cache_device)
    if _installed is not None:
        if chosen != _installed:
            raise RuntimeError(f"mxcomm is already installed, with other options: {_installed.shared()}")
        return
    _installed, router = chosen, Router(chosen)
    settings.configure(cache=chosen.cache, cache_device=chosen.cache_device)
    job, undeclared = _Job(router), Undeclared(router)
    if chosen.rounds_weights() and os.environ.get("RANK", "0") == "0":
        logging.getLogger("mxcomm").warning(
            "mxcomm: %s", targets.rounded_weights(chosen.codec(targets.WEIGHTS))
        )
    basics = lambda: groups.watch_default(job.changed), lambda: tap.take_all(undeclared)
    if all(frameworks.attempt(router, "all traffic", watch) for watch in basics):
        frameworks.watch_all(router, undeclared)
    atexit.register(job.report)


class _Job:
    """Follows the default group, at whose end rank 0 collects the ranks' accounts."""

    def __init__(self, router: Router) -> None:
        self._router, self._process = router, os.getpid()
        self._ranks = 0
        self._accounts: list[Account] = []

    def changed(self, world: groups.World | None) -> None:
        router = self._router
        if router.store is not None:
            # After a failure the peers may never come, and the GPU may never answer.
            well = sys.exc_info()[0] is None and not hasattr(sys, "last_value")
            ending, router.store = router.store, None
            self._accounts = ending.collect(lambda: account.of_rank(ending.rank, router, well), patient=well)
        if world is not None:
            router.store = JobStore(world, router.options.shared())
            self._ranks = world.size

    def report(self) -> None:
        if os.getpid() != self._process:
            return
        # Unless the script has failed, calls that nobody waited for end first, as they would without us.
        if not hasattr(sys, "last_value"):
            group.finish_all()
        self._router.meter.finish()
        self.changed(None)
        chosen = self._router.options
        if not self._accounts and (self._ranks or os.environ.get("RANK", "0") != "0"):
            return
        report = reports.build(self._accounts, self._ranks, chosen.observe, chosen.compress, chosen.exact)
        report["notes"] = list(dict.fromkeys([*self._router.notes, *report["notes"]]))
        print(text.render(report), file=sys.stderr, flush=True)
        if chosen.report is not None:
            reports.save(report, chosen.report)
