"""Compresses the gradients of FSDP2's `fully_shard`, and if asked its weights.

fully_shard(model)
mxcomm.fsdp.register(model)
"""

import functools
import warnings
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._compat import fsdp, groups
from ._compat.tap import Call
from ._core import call
from ._core.feedback import ErrorFeedback, Segment, check_feedback
from ._core.group import member
from ._native import memory
from ._native.plan import REDUCE_SCATTER
from ._ops import buffers, reduce, tapped
from ._policy import names, settings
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
        weights: a codec, such as "int8:128", for the parameters that a forward or backward pass gathers.
        hsdp: also compress the all-reduce between replicas.
        exact: patterns of the names of parameters that pass through no codec.
    """
    codec, feedback, patterns = names.spelling(codec), check_feedback(feedback), Patterns(exact)
    others = {"all_gather": names.spelling(weights or "none"), "all_reduce": codec if hsdp else "none"}
    parameter_groups = fsdp.parameter_groups(model)
    keys = {} if feedback is None else feedback._adopt(model)
    kept = {p for name, p in model.named_parameters(remove_duplicate=False) if patterns.match(name)}
    if patterns.unmatched:
        raise ValueError(
            f"mxcomm: no parameter's name matches {', '.join(map(repr, sorted(patterns.unmatched)))}"
        )
    known = set(model.parameters())
    for group in parameter_groups:
        parameters = fsdp.sharded_parameters(group) if feedback is not None or kept else {}
        if not known.issuperset(parameters.values()):
            raise RuntimeError("mxcomm: feedback and exact need the parameters to be sharded now")
        by_record = {record: keys.get(parameter, "") for record, parameter in parameters.items()}
        exact_records = {record for record, parameter in parameters.items() if parameter in kept}
        fsdp.set_reduce_scatter(group, gradients := _ReduceScatter(codec, feedback, by_record, exact_records))
        if set(others.values()) != {"none"}:
            fsdp.serve(_Others(others, gradients), group)
        shards, replicas = (1 if ranks is None else ranks.size() for ranks in fsdp.process_groups(group))
        if shards == 1 < replicas and not hsdp:
            warnings.warn(
                "mxcomm compresses nothing here: the mesh has only replicas, which need hsdp=True",
                stacklevel=2,
            )


class _ReduceScatter:
    """One buffer's reduce-scatter, in the form that `set_custom_reduce_scatter` takes."""

    def __init__(
        self, codec: str, feedback: ErrorFeedback | None, keys: dict[object, str], exact: set[object]
    ) -> None:
        self._codec, self._feedback, self._keys, self._exact = codec, feedback, keys, exact
        self.steps = 0
        self.shards: list[fsdp.Shard] = []

    def is_exact(self, shard: fsdp.Shard) -> bool:
        return shard.record in self._exact

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return memory.empty(size, dtype, device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: reduce.Op,
        async_op: bool = False,
    ) -> dist.Work | None:
        ranks, dst, src, feedback = member(group), output_tensor, input_tensor, self._feedback
        shares = buffers.shares_of([self.shards], self.is_exact, gathers=False)
        shards = buffers.layout_of(REDUCE_SCATTER, shares, ranks)
        scale = reduce.factor(op, ranks.size)
        what = reduce.collective("fsdp", REDUCE_SCATTER, self._codec, src, scale, feedback is not None)
        stock = functools.partial(groups.reduce_scatter, op=op, group=group)
        step, self.steps = self.steps, self.steps + 1
        if what is None or buffers.all_exact(shares) or reduce.left_to_pytorch(ranks, what, shards, src):
            return stock(dst, src, async_op=async_op)  # type: ignore[no-any-return]
        residual = None
        if feedback is not None:
            segments = tuple(Segment(self._keys[shard.record], shard.values) for shard in self.shards)
            residual = feedback._lend(segments, src.device, feedback._loss_scale(), rows=ranks.size)
        prepared = buffers.prepare(
            ranks, what, shares, dst, src, step=step, forward=False, residual=residual, stock=stock
        )
        return call.launch(prepared, async_op)


class _Others:
    """One buffer's all-gather and all-reduce, which not every release of FSDP lets a comm make."""

    def __init__(self, codecs: dict[str, str], gradients: _ReduceScatter) -> None:
        self._codecs, self._gradients = codecs, gradients
        self._reductions = 0

    def __call__(self, made: Call, buffer: fsdp.Buffer) -> dist.Work | None:
        codec, scale = self._codecs.get(made.name, "none"), tapped.factor(made, buffer.premultiplier)
        shares = buffers.shares_of(buffer.shares or (), self._gradients.is_exact, made.name == "all_gather")
        wanted = codec != "none" and settings.current().enabled and buffer.for_pass and fsdp.is_own(made)
        if not wanted or scale is None or buffers.all_exact(shares) or not tapped.is_encodable(made):
            return made.stock()
        step = self._reductions if made.name == "all_reduce" else self._gradients.steps
        self._reductions += made.name == "all_reduce"
        return tapped.collective(made, f"fsdp.{made.name}", codec, scale, shares, step=step, forward=False)
