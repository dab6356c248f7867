"""Compresses the gradients of FSDP2's `fully_shard`, and if asked its weights.

fully_shard(model)
mxcomm.fsdp.register(model)
"""

import warnings
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn

from ._compat import fsdp2, tap
from ._compat.request import Describe, Request
from ._core.feedback import ErrorFeedback, Segment, check_feedback
from ._core.group import member
from ._native import memory
from ._ops import buffers, changes, reduce, tapped
from ._policy import exact as parameters
from ._policy import names, settings, targets
from ._policy.exact import Patterns

__all__ = ["register"]


def register(
    model: nn.Module,
    *,
    codec: str = names.BACKWARD,
    feedback: ErrorFeedback | None = None,
    weights: str | None = None,
    hsdp: bool = False,
    exact: Iterable[str] = (),
) -> None:
    """Makes every `fully_shard` unit in a model compress its gradients' reduce-scatter.

    Call it after the last `fully_shard`.

    Args:
        feedback: error feedback for the reduce-scatter. It holds a float32 for each unsharded gradient value
            on every rank.
        weights: a codec for the parameters that a forward or backward pass gathers. "delta" sends only what
            has changed, and keeps every bit. One that rounds, such as "int8:128", can harm a model and gives
            a warning; a unit that has a frozen parameter then stays exact.
        hsdp: also compress the all-reduce between replicas.
        exact: patterns of the names of parameters that pass through no codec.
    """
    codec, feedback, patterns = names.spelling(codec), check_feedback(feedback), Patterns(exact)
    gathers = names.spelling_or_delta(weights or "none")
    others = {"all_gather": gathers, "all_reduce": codec if hsdp else "none"}
    codecs = {"reduce_scatter": codec} | {call: name for call, name in others.items() if name != "none"}
    parameter_groups, known = fsdp2.parameter_groups(model), fsdp2.names_by_parameter(model)
    if feedback is not None:
        feedback._adopt(model)
    patterns.match_any(name for each in known.values() for name in each)
    if patterns.unmatched:
        raise ValueError(
            f"mxcomm: no parameter's name matches {', '.join(map(repr, sorted(patterns.unmatched)))}"
        )
    sharded = (parameter for group in parameter_groups for parameter in fsdp2.sharded_parameters(group))
    if (feedback is not None or patterns.patterns) and not all(parameter in known for parameter in sharded):
        raise RuntimeError("mxcomm: feedback and exact need the parameters to be sharded now")
    if gathers not in ("none", names.DELTA):
        warnings.warn(f"mxcomm: {targets.rounded_weights(gathers)}", stacklevel=2)
        fsdp2.allow_rounded_weights()
    if hsdp:
        tap.install()
    fsdp2.allocate = memory.empty
    for group in parameter_groups:
        fsdp2.serve(dict.fromkeys(codecs, _Unit(codecs, feedback, patterns)), group, known)
        shards, replicas = (1 if ranks is None else ranks.size() for ranks in fsdp2.process_groups(group))
        if shards == 1 < replicas and not hsdp:
            warnings.warn(
                "mxcomm compresses nothing here: the mesh has only replicas, which need hsdp=True",
                stacklevel=2,
            )


class _Unit:
    """Makes the collectives of one group of parameters."""

    def __init__(self, codecs: dict[str, str], feedback: ErrorFeedback | None, patterns: Patterns) -> None:
        self._codecs, self._feedback, self._patterns = codecs, feedback, patterns
        self._steps = {"reduce_scatter": 0, "all_reduce": 0}

    def __call__(self, request: Request, describe: Describe | None) -> dist.Work | None:
        if describe is None:
            return request.stock()
        name, scatters = request.name, request.name == "reduce_scatter"
        if self._codecs[name] == names.DELTA:
            return _gather_changes(request)
        step = self._steps["reduce_scatter" if name == "all_gather" else name]
        if name in self._steps:
            self._steps[name] += 1
        if (
            request.factor is None
            or not tapped.is_encodable(request)
            or isinstance(contents := describe(), str)
        ):
            return request.stock()

        group, dst, src = member(request.group), request.dst[0], request.src[0]
        feedback, pattern = self._feedback if scatters else None, buffers.PATTERNS[name]
        title = "fsdp" if scatters else f"fsdp.{name}"
        what = buffers.declared(
            title, pattern, self._codecs[name], request.factor, feedback=feedback is not None
        )
        if not settings.current().enabled:
            buffers.observe(group, what, contents, self._patterns, src)
            return request.stock()
        stock = reduce.stock_of(group, pattern, request.op) if request.op is not None else None
        if (call := buffers.call_for(group, what, contents, self._patterns, dst, src, stock)) is None:
            return request.stock()
        residual, request.encoded = None, True
        if feedback is not None:
            segments = tuple(
                Segment(parameters.plain(part.names[0]), part.values) for part in contents.shares[0]
            )
            residual = feedback._lend(segments, src.device, feedback._loss_scale(), rows=group.size)
        return call(dst, src, request.async_op, step, False, residual)


def _gather_changes(request: Request) -> dist.Work | None:
    changes.read_as_halves(request)
    if not changes.suits(src := request.first):
        return request.stock()
    what = buffers.declared("fsdp.all_gather", buffers.PATTERNS[request.name], names.DELTA, 1.0)
    return changes.make(request, what, request.dst[0], src)
