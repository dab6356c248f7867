"""Puts a process's collectives under mxcomm, and reports on them when it ends."""

import atexit
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .._compat import fsdp, fsdp1, groups, meshes, patch, tap
from .._core import call
from .._native import memory
from .._observe import text
from .._policy import names, targets
from . import frameworks, options, roll
from . import report as reports
from .options import Options
from .router import Router

_installed: Options | None = None


def install(
    compress: Mapping[str, str] | None = None,
    observe: bool = False,
    report: str | os.PathLike[str] | None = None,
    *,
    exact: Iterable[str] = (),
    min_bytes: int | None = None,
) -> None:
    """Compresses a job's traffic, as `python -m mxcomm` does. Call it on every rank, before making the model.

    $MXCOMM_OPTIONS gives the options that the arguments leave open. Rank 0 prints a report at exit.

    Args:
        compress: a codec for each target: "gradients", "weights", "embeddings", "all_to_all", or the name of
            a mesh dimension. The first three are compressed by default; "none" keeps one exact.
        observe: change nothing, and report what would pay.
        report: a .json or .html file for the report.
        exact: patterns of the names of parameters that pass through no codec.
        min_bytes: a smaller reduction, gather or send is exact. The default is 64 KiB.
    """
    global _installed
    chosen = options.resolve(compress, observe, report, exact, min_bytes)
    if _installed is not None:
        if chosen != _installed:
            raise RuntimeError(f"mxcomm is already installed, with other options: {_installed.shared()}")
        return
    _installed, job = chosen, _Job(router := Router(chosen))

    def watch_fsdp() -> None:
        fsdp.serve(router.serve_fsdp)
        fsdp1.serve(router.serve_fsdp)
        if not chosen.observe:
            fsdp.allocate_with(memory.empty)

    call.watcher = router.meter.around
    tap.take_all(router.serve)
    meshes.watch()
    frameworks.watch_ddp(router)
    patch.on_import("torch.distributed.fsdp", watch_fsdp)
    patch.on_import("torchrec", functools.partial(frameworks.watch_torchrec, router))
    groups.watch_default(job.changed)
    atexit.register(job.report)


class _Job:
    """Follows the default group, at whose end rank 0 collects the ranks' accounts."""

    def __init__(self, router: Router) -> None:
        self._router, self._process = router, os.getpid()
        self._occasions, self._ranks = 0, 0
        self._accounts: list[dict[str, Any]] = []

    def changed(self, world: groups.World | None) -> None:
        router = self._router
        if router.roll is not None:
            # After a failure the peers may never come, and the GPU may never answer.
            well = sys.exc_info()[0] is None and not hasattr(sys, "last_value")
            ending, router.roll = router.roll, None
            self._accounts = ending.gather(self._account(ending.rank, well), patient=well)
        if world is not None:
            self._occasions += 1
            router.roll = roll.Roll(world, self._occasions, router.options.shared())
            self._ranks = router.roll.size

    def _account(self, rank: int, well: bool) -> dict[str, Any]:
        router, rows, domains = self._router, [], {}
        for (key, _, device), row in list(router.meter.ledger.rows.items()):
            codecs = {*targets.CANDIDATES, key.codec} - {"none"}
            account = row.account([codec for codec in codecs if not names.by_job(codec)], well)
            rows.append(key._asdict() | account)
            domains[device.type] = roll.label(device)
        matched = set(router.patterns.patterns) - router.patterns.unmatched
        return {"rank": rank, "rows": rows, "domains": domains, "notes": router.notes, "matched": [*matched]}

    def report(self) -> None:
        if os.getpid() != self._process:
            return
        self.changed(None)
        chosen = self._router.options
        if not self._accounts and (self._occasions or os.environ.get("RANK", "0") != "0"):
            return
        report = reports.build(self._accounts, self._ranks, chosen.observe, chosen.compress, chosen.exact)
        print(text.render(report), file=sys.stderr, flush=True)
        if chosen.report is not None:
            reports.save(report, chosen.report)
