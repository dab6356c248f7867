"""Connects the adapter for DeepSpeed to the router."""

import functools

import torch.distributed as dist

from .._compat import deepspeed, reasons
from .._compat.request import Describe, Request
from .._policy.targets import GRADIENTS, WEIGHTS
from . import declared
from .router import Router


def watch(router: Router) -> None:
    listener = deepspeed.Listener(
        serve=functools.partial(_serve, router),
        leave=lambda request, reason: router.meter.stock(request, "", reason),
        unknown=functools.partial(router.note_unknown, "DeepSpeed's traffic"),
        started=functools.partial(_started, router),
    )
    deepspeed.serve_all(listener)


def _serve(router: Router, request: Request, describe: Describe | None) -> dist.Work | None:
    if request.name != "reduce":
        return declared.serve(router, "DeepSpeed", request, describe)
    # As a reduce-scatter with one shard, every rank's term would cross the root's link.
    if not (reason := router.obstacle(request, GRADIENTS)):
        router.note(
            "DeepSpeed's gradients stay exact, because no codec serves a reduce to one rank. "
            "Leave use_multi_rank_bucket_allreduce at its default, true"
        )
    return router.meter.stock(request, GRADIENTS, reason or reasons.CALL)


def _started(router: Router, engine: deepspeed.Engine) -> None:
    if engine.gathers_weights and router.options.rounds_weights():
        raise ValueError(
            f"mxcomm: weights={router.options.codec(WEIGHTS)} would round the model for good, since "
            "DeepSpeed saves its gathered weights or writes them back. Give weights the codec delta or none"
        )
    router.see_names(engine.names)
    for setting in () if router.options.observe else engine.quantizes:
        router.note(f"the script gives DeepSpeed {setting}, which is used in place of our codec")
