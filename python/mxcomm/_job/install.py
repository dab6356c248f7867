"""Puts a process's collectives under mxcomm, at the word of the script or of the environment."""

import os
from collections.abc import Iterable, Mapping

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
) -> None:
    """Compresses a job's traffic, as `python -m mxcomm` does. Call it on every rank, before making the model.

    $MXCOMM_OPTIONS gives the options that the arguments leave open, and the arguments override what the
    process has inherited from it or from `-m mxcomm`. Rank 0 prints a report when the job ends.

    Args:
        compress: a codec for each target: "gradients", "weights", "embeddings", "all_to_all",
            "broadcasts", a mesh dimension's name, a name given to `traffic`, or "@" and a function's name.
            By default gradients and embeddings are rounded,
            and weights take the lossless "delta"; "none" leaves a target to PyTorch.
        observe: change nothing, and report what would pay.
        report: a .json or .html file for the report.
        exact: patterns of the names of parameters that pass through no codec.
        min_bytes: a smaller reduction, gather or send is exact. The default is 64 KiB.
        cache: with `cache_device`, the memory for the bases of delta, as in `configure`.
    """
    chosen = options.resolve(compress, observe, report, exact, min_bytes, cache, cache_device)
    if _job is not None and not _job.inherited and chosen != _job.router.options:
        raise RuntimeError(f"mxcomm is already installed, with other options: {_job.router.options.shared()}")
    _start(chosen, inherited=False)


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
    elif is_new:
        _job.adopt(chosen)
    _job.inherited = inherited
    if is_new:
        settings.configure(cache=chosen.cache, cache_device=chosen.cache_device)
        frameworks.follow_options(_job.router)
