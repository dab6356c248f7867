"""Puts a process's collectives under mxcomm, at the word of the script or of the environment."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from .._compat import groups, tap
from .._policy import settings
from . import frameworks, options
from .job import Job
from .options import Options
from .router import Router
from .undeclared import Undeclared

SWITCH = "MXCOMM_ENABLE"

_job: Job | None = None


def install(
    compress: Mapping[str, str] | None = None,
    observe: bool = False,
    report: str | os.PathLike[str] | None = None,
    *,
    exact: Iterable[str] = (),
    min_bytes: int | None = None,
    cache: int | str | None = None,
    cache_device: str | None = None,
    trial: bool = False,
    trial_steps: int | None = None,
    report_every: float | None = None,
) -> None:
    """Compresses a job's traffic, as `python -m mxcomm` does. Call it on every rank, before making the model.

    $MXCOMM_OPTIONS gives the options that the arguments leave open, and the arguments override what the
    process has inherited from it or from `-m mxcomm`. Rank 0 prints a report when the job ends.

    Args:
        compress: a codec for each target: "gradients", "weights", "embeddings", "all_to_all",
            "broadcasts", a mesh dimension's name, a name given to `traffic`, or "@" and a function's name.
            By default gradients and embeddings are rounded,
            and weights take the lossless "delta"; "none" leaves a target to PyTorch.
        observe: change nothing, and predict the gain.
        report: a .json or .html file for the report.
        exact: patterns of the names of parameters that pass through no codec.
        min_bytes: a smaller reduction, gather or send is exact. The default is 64 KiB.
        cache: with `cache_device`, the memory for the bases of delta, as in `configure`.
        trial: take turns between stock and compressed steps, and go on with the targets that paid.
        trial_steps: asks for a trial of so many steps. The default is 48.
        report_every: the seconds after which the report's file is rewritten. The default is 120.
    """
    more = cache, cache_device, trial, trial_steps, report_every
    chosen = options.resolve(compress, observe, report, exact, min_bytes, *more)
    if _job is not None and not _job.inherited and chosen != _job.router.options:
        raise RuntimeError(f"mxcomm is already installed, with other options: {_job.router.options.shared()}")
    _start(chosen, inherited=False)


def report() -> dict[str, Any]:
    """Returns an unchanged job's report so far, as its JSON file would hold it. docs/verdict.md has the keys.

    One rank can call it alone, and then waits about a tenth of a second for the others' figures. Once the
    default group has been destroyed, rank 0 gets the last report, and other ranks their own part of it.
    """
    if _job is None:
        raise RuntimeError("mxcomm: there is a report only under `-m mxcomm`, MXCOMM_ENABLE=1 or `install`")
    return _job.report()


def inherit() -> None:
    """Installs with the options of the environment, if that asks for it."""
    if (text := os.environ.get(SWITCH, "").strip().lower()) in ("1", "true", "yes", "on"):
        _start(options.resolve(None, False, None, (), None), inherited=True)
    elif text not in ("", "0", "false", "no", "off"):
        raise ValueError(f"mxcomm: {SWITCH} must be 1 or 0, not {text!r}")


def _start(chosen: Options, inherited: bool) -> None:
    global _job
    is_new = _job is None or chosen != _job.router.options
    if _job is None:
        _job = Job(router := Router(chosen), inherited)
        undeclared = Undeclared(router)
        basics = lambda: groups.watch_default(_job.changed), lambda: tap.take_all(undeclared)
        if all(frameworks.attempt(router, "all traffic", watch) for watch in basics):
            frameworks.watch_all(router, undeclared)
        elif router.store is None and os.environ.get("RANK", "0") == "0":  # Its report is to say why.
            _job.changed(groups.World(dist.HashStore(), 0, 1))
    elif is_new:
        _job.adopt(chosen)
    _job.inherited = inherited
    if is_new:
        settings.configure(cache=chosen.cache, cache_device=chosen.cache_device)
        frameworks.follow_options(_job.router)
