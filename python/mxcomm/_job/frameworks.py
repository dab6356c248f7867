"""Connects each framework's adapter to the router. An adapter that does not know a release stays out."""

import functools
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import ddp, fsdp1, fsdp2, meshes, patch, reasons, tensor_parallel, zero
from .._compat.request import Request
from .._core.group import member
from .._native import memory
from .._ops import buckets
from .._ops.buckets import Buckets, Future
from .._policy.targets import EMBEDDINGS, GRADIENTS, WEIGHTS
from . import declared, deepspeed, megatron
from .meter import Line
from .router import Router
from .undeclared import Undeclared

_FSDP = {"FSDP1": fsdp1, "FSDP2": fsdp2}


def watch_all(router: Router, undeclared: Undeclared) -> None:
    """The adapters read the options only when they act, since a script may yet give its own."""
    adapt, names = functools.partial(_adapt, router), WeakIdKeyDictionary()
    named = functools.partial(_learn_names, router, names)

    def hook_for(group: dist.ProcessGroup) -> ddp.Hook | None:
        if router.switched_off(GRADIENTS):  # Even a hook that rounds nothing may change DDP's bits.
            undeclared.replicated.add(group)
            return None
        return _DdpHook(router, names, group)

    attempt(router, "the traffic of mesh dimensions", meshes.watch)
    attempt(router, "DDP's traffic", lambda: ddp.hook_all(hook_for, named, router.note))
    adapt(
        "torch.distributed._composable.replicate", "replicate's traffic", lambda: ddp.watch_replicate(named)
    )
    for name, adapter in _FSDP.items():
        serve = functools.partial(
            adapter.serve_all, functools.partial(declared.serve, router, "FSDP"), router.see_names
        )
        adapt("torch.distributed.fsdp", f"{name}'s traffic", serve)
    weights = functools.partial(declared.serve_broadcast, router, WEIGHTS)
    adapt("torch.distributed.optim", "ZeroRedundancyOptimizer's traffic", lambda: zero.serve_all(weights))
    adapt("torch.distributed.pipelining", "a pipeline's traffic", meshes.watch_pipelines)
    patch.on_import("torch.distributed.tensor.parallel", functools.partial(_watch_layers, router, undeclared))
    adapt("torchrec", "TorchRec's traffic", functools.partial(_watch_torchrec, router))
    adapt("deepspeed", "DeepSpeed's traffic", functools.partial(deepspeed.watch, router))
    adapt("megatron.core", "Megatron's traffic", functools.partial(megatron.watch, router))


def follow_options(router: Router) -> None:
    """Makes the changes to FSDP that only some options need."""
    fsdp2.allocate = None if router.options.observe else memory.empty
    for name, adapter in _FSDP.items() if router.options.rounds_weights() else ():
        _adapt(router, "torch.distributed.fsdp", f"{name}'s gather", adapter.allow_rounded_weights)


def _adapt(router: Router, package: str, traffic: str, watch: Callable[[], object]) -> None:
    patch.on_import(package, functools.partial(attempt, router, traffic, watch))


def attempt(router: Router, traffic: str, watch: Callable[[], object]) -> bool:
    """Puts all of an adapter's wrappers in place, or none, in which case the report says why."""
    try:
        with patch.all_or_none():
            watch()
    except (patch.MissingError, AttributeError, ImportError) as error:
        router.note_unknown(traffic, error)
        return False
    return True


def _watch_layers(router: Router, undeclared: Undeclared) -> None:
    """Without this adapter, logits could not be told from activations."""
    undeclared.knows_layers = attempt(router, "the traffic of mesh dimensions", tensor_parallel.watch)


def _learn_names(
    router: Router, names: WeakIdKeyDictionary, parameters: Iterable[tuple[str, Tensor]]
) -> None:
    for name, parameter in parameters:
        router.see_names([name])
        names[parameter] = (*names.get(parameter, ()), name)


class _DdpHook:
    """The hook of one model."""

    def __init__(self, router: Router, names: WeakIdKeyDictionary, group: dist.ProcessGroup) -> None:
        self._router, self._group, self._names = router, group, names
        self._buckets, self._steps = Buckets(), -1

    def __call__(self, bucket: dist.GradBucket, averages: bool) -> Future:
        gradients, group, router = bucket.buffer(), self._group, self._router
        factor = 1 / group.size() if averages else 1.0
        self._steps += self._buckets.starts_pass(bucket)

        def stock() -> dist.Work:
            return buckets.all_reduce(gradients.mul_(factor), group)

        if group.size() == 1:
            return buckets.future_of(stock(), gradients)
        request = Request("all_reduce", group, [gradients], [gradients], True, stock)
        request.factor = factor
        route = router.route(request, GRADIENTS, overlaps=True)
        if isinstance(route, Line) and route.row.key.reason != reasons.SMALL:
            return buckets.future_of(router.meter.stock_on(route, request), gradients)  # type: ignore[arg-type]
        parameters, call = bucket.parameters(), None
        contents = self._buckets.contents(parameters, lambda parameter: self._names.get(parameter, ("",)))
        if not isinstance(route, Line):
            call = self._buckets.call_for(member(group), route, contents, router.patterns, gradients)
        measure = None
        if not gradients.is_sparse:
            measure = router.gradient_errors.watch(request, contents, gradients, call is not None, True)
        if call is not None:
            future = self._buckets.reduce(call, gradients, parameters, self._steps)
        else:
            line = route if isinstance(route, Line) else router.meter.line(request, GRADIENTS, reasons.EXACT)
            future = buckets.future_of(router.meter.stock_on(line, request), gradients)  # type: ignore[arg-type]
        return future if measure is None else future.then(functools.partial(_measured, measure))


def _measured(measure: Callable[[Tensor], None], done: Future) -> Tensor:
    measure(result := done.value())
    return result


def _watch_torchrec(router: Router) -> None:
    from .._compat import torchrec as inside  # Only a job that has imported TorchRec comes here.

    inside.watch(lambda model: attempt(router, "TorchRec's traffic", lambda: _compress(router, model)))


def _compress(router: Router, model: nn.Module) -> None:
    from .. import torchrec
    from .._compat import torchrec as inside

    for module in () if router.switched_off(EMBEDDINGS) else inside.sharded_modules(model):
        if inside.has_own_codecs(module):
            router.note("the script gives TorchRec its own codecs, which are used in place of ours")
        elif (world := dist.group.WORLD) is not None and not router.attendance.is_complete_now(world):
            router.note(f"TorchRec's traffic stays exact, because {reasons.ABSENT}", on_any_rank=True)
        else:
            inside.is_left_out = lambda group: router.waits_its_turn(group, EMBEDDINGS, EMBEDDINGS)
            torchrec.compress(module, router.options.codec(EMBEDDINGS))
