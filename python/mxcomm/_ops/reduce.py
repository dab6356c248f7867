"""All-reduce, reduce-scatter and all-gather with PyTorch's arguments."""

from collections.abc import Callable, Hashable

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import groups, pytorch, tap
from .._compat.groups import AnyGroup
from .._core import prepare
from .._core.call import PreparedCall, Residual
from .._core.feedback import ErrorFeedback, Segment
from .._core.group import Group, find
from .._core.kind import Collective
from .._native.layout import RUNS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from .._policy import names, settings
from . import changes, compiled, passing
from .graph import Arguments, rules

Op = dist.ReduceOp | dist.ReduceOp.RedOpType
_SUM, _AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def all_reduce(
    tensor: Tensor,
    op: Op = dist.ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    codec: str = names.BACKWARD,
    feedback: ErrorFeedback | None = None,
    key: str | None = None,
) -> dist.Work | None:
    """Is `torch.distributed.all_reduce`, with floating-point sums compressed on the way.

    Every rank ends with the same bits, and a value is rounded twice whatever the number of ranks.
    Other types of tensor, and other operations than SUM and AVG, go to PyTorch unchanged.

    Args:
        feedback: keeps what rounding leaves out, and adds it to the next call with the same key.
        key: names the tensor in `feedback`, as a parameter's name does.
    """
    if is_dynamo_compiling() and compiled.can_fill(tensor, tensor, group, op=op):
        return compiled.fill(tensor, tensor, group, _traced("all_reduce", op, codec, feedback, key), async_op)
    return _all_reduce(tensor, group, async_op, codec, op, feedback, key)


@pytorch.not_compiled
def _all_reduce(
    tensor: Tensor,
    group: AnyGroup,
    async_op: bool,
    codec: str,
    op: Op,
    feedback: ErrorFeedback | None,
    key: str | None,
) -> dist.Work | None:
    if (ranks := find(group)) is None:
        return None
    residual = None if feedback is None and key is None else _residual(feedback, key, tensor)
    scale = factor(op, ranks.size)
    form = tensor.numel(), tensor.dtype, tensor.device, tensor.layout
    signature = ALL_REDUCE, codec, scale, residual is None, form, settings.version
    if (call := ranks.calls.get(signature)) is None:
        what = collective("all_reduce", ALL_REDUCE, codec, tensor, scale, residual is not None)
        whole = Layout((), SEGMENTS, (tensor.numel(),), more=(0,))
        if what is None or left_to_pytorch(ranks, what, whole, tensor):
            return tap.unseen(dist.all_reduce, tensor, op, ranks.process_group, async_op)  # type: ignore[no-any-return]
        call = _prepare(ranks, signature, what, whole, tensor, tensor, op)
    return call(tensor, tensor, async_op, None, True, residual)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Op = dist.ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    codec: str = names.BACKWARD,
    feedback: ErrorFeedback | None = None,
    key: str | None = None,
) -> dist.Work | None:
    """Is `torch.distributed.reduce_scatter_tensor`, with floating-point sums compressed on the way.

    Each rank's part is rounded once, and the parts are added in float32, in rank order. The rest is as for
    `all_reduce`.
    """
    if is_dynamo_compiling() and compiled.can_fill(output, input, group, op=op):
        given = _traced("reduce_scatter_tensor", op, codec, feedback, key)
        return compiled.fill(output, input, group, given, async_op)
    return _reduce_scatter(output, input, group, async_op, codec, op, feedback, key)


@pytorch.not_compiled
def _reduce_scatter(
    output: Tensor,
    input: Tensor,
    group: AnyGroup,
    async_op: bool,
    codec: str,
    op: Op,
    feedback: ErrorFeedback | None,
    key: str | None,
) -> dist.Work | None:
    if (ranks := find(group)) is None:
        return None
    residual = None if feedback is None and key is None else _residual(feedback, key, input)
    scale = factor(op, ranks.size)
    signature = REDUCE_SCATTER, codec, scale, residual is None, _forms(output, input), settings.version
    if (call := ranks.calls.get(signature)) is None:
        what = collective("reduce_scatter_tensor", REDUCE_SCATTER, codec, input, scale, residual is not None)
        shards = Layout((), RUNS, [output.numel()] * ranks.size)
        if what is None or not _is_shard(output, input, ranks) or left_to_pytorch(ranks, what, shards, input):
            return tap.unseen(groups.reduce_scatter, output, input, op, ranks.process_group, async_op)  # type: ignore[no-any-return]
        call = _prepare(ranks, signature, what, shards, output, input, op)
    return call(output, input, async_op, None, True, residual)


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: AnyGroup = None,
    async_op: bool = False,
    *,
    codec: str = names.BACKWARD,
) -> dist.Work | None:
    """Is `torch.distributed.all_gather_into_tensor`, with floating-point values compressed on the way.

    A rank's own part is rounded too, so every rank ends with the same bits. Other types go to PyTorch.
    The codec "delta" rounds nothing, and sends what has changed since the last such call, as in `broadcast`.
    """
    dst, src = output_tensor, input_tensor
    if is_dynamo_compiling() and compiled.can_fill(dst, src, group):
        return compiled.fill(dst, src, group, Arguments("all_gather_into_tensor", codec), async_op)
    return _all_gather(dst, src, group, async_op, codec)


@pytorch.not_compiled
def _all_gather(dst: Tensor, src: Tensor, group: AnyGroup, async_op: bool, codec: str) -> dist.Work | None:
    if (ranks := find(group)) is None:
        return None
    signature = ALL_GATHER, codec, _forms(dst, src), settings.version
    if (call := ranks.calls.get(signature)) is None and names.is_delta(codec):
        if not changes.suits(src) or not _is_shard(src, dst, ranks):
            return tap.unseen(groups.all_gather, dst, src, ranks.process_group, async_op)  # type: ignore[no-any-return]
        call = changes.call_for(
            ranks, Collective("all_gather_into_tensor", ALL_GATHER, names.DELTA), dst, src
        )
    elif call is None:
        what = collective("all_gather_into_tensor", ALL_GATHER, codec, src, 1.0)
        shards = Layout((), RUNS, [src.numel()] * ranks.size)
        if what is None or not _is_shard(src, dst, ranks) or left_to_pytorch(ranks, what, shards, src):
            return tap.unseen(groups.all_gather, dst, src, ranks.process_group, async_op)  # type: ignore[no-any-return]
        call = _prepare(ranks, signature, what, shards, dst, src, dist.ReduceOp.SUM)
    return call(dst, src, async_op)


def _forms(dst: Tensor, src: Tensor) -> tuple[object, ...]:
    return dst.numel(), src.numel(), dst.dtype, src.dtype, dst.device, src.device, src.layout


def _prepare(
    group: Group, signature: Hashable, what: Collective, shards: Layout, dst: Tensor, src: Tensor, op: Op
) -> PreparedCall:
    call = prepare.prepare(group, what, shards, shards, dst, src, stock_of(group, what.pattern, op))
    group.remember(signature, call)
    return call


def stock_of(group: Group, pattern: int, op: Op) -> Callable[..., dist.Work | None]:
    """Returns PyTorch's own reduction or gather, from a flat destination and source."""

    def stock(dst: Tensor, src: Tensor, async_op: bool = False) -> dist.Work | None:
        work: dist.Work | None
        if pattern >= ALL_REDUCE:
            work = tap.unseen(dist.all_reduce, dst, op, group.process_group, async_op)
        elif pattern == REDUCE_SCATTER:
            work = tap.unseen(groups.reduce_scatter, dst, src, op, group.process_group, async_op)
        else:
            src = src / group.size if op == dist.ReduceOp.AVG else src
            work = tap.unseen(groups.all_gather, dst, src, group.process_group, async_op)
        return work

    return stock


def _traced(name: str, op: Op, codec: str, feedback: ErrorFeedback | None, key: str | None) -> Arguments:
    return Arguments(
        name, codec, op=compiled.op_name(op), feedback=compiled.feedback_number(feedback), key=key
    )


def _from_graph(
    dst: Tensor, src: Tensor, given: Arguments, group: AnyGroup, async_op: bool
) -> dist.Work | None:
    if given.name == "all_gather_into_tensor":
        return _all_gather(dst, src, group, async_op, given.codec)
    op, feedback = compiled.OPS[given.op], compiled.feedbacks[given.feedback] if given.feedback else None
    if given.name == "all_reduce":
        return _all_reduce(dst.copy_(src), group, async_op, given.codec, op, feedback, given.key)
    return _reduce_scatter(dst, src, group, async_op, given.codec, op, feedback, given.key)


rules.update(all_reduce=_from_graph, reduce_scatter_tensor=_from_graph, all_gather_into_tensor=_from_graph)


def factor(op: Op, ranks: int) -> float | None:
    """Is `groups.factor`, with less to do for the usual operations."""
    return 1.0 if op is _SUM else 1 / ranks if op is _AVG else groups.factor(op, ranks)


def collective(
    name: str, pattern: int, codec: str, src: Tensor, factor: float | None, feedback: bool = False
) -> Collective | None:
    """Returns None for a reduction that no codec can serve."""
    codec = names.spelling(codec)
    if factor is None or not passing.is_encodable(src, codec):
        return None
    return Collective(name, pattern, codec, factor, feedback)


def left_to_pytorch(group: Group, what: Collective, shards: Layout, src: Tensor) -> bool:
    """Says whether compression is switched off. The statistics then still see the call."""
    if settings.current().enabled:
        return False
    with passing.unobservable:
        prepare.observe(group, what, shards, shards, src)
    return True


def _is_shard(shard: Tensor, whole: Tensor, group: Group) -> bool:
    """Refuses tensors that do not fit, unless compression is switched off and PyTorch is the judge."""
    if (shard.dtype, shard.device) != (whole.dtype, whole.device):
        problem = (
            f"a shard is {shard.dtype} on {shard.device}, but the whole is {whole.dtype} on {whole.device}"
        )
    elif whole.numel() != group.size * shard.numel():
        problem = (
            f"with {group.size} ranks and shards of {shard.numel()} values, "
            f"the whole must have {group.size * shard.numel()}, not {whole.numel()}"
        )
    else:
        return True
    if settings.current().enabled:
        raise ValueError(f"mxcomm: {problem}")
    return False


def _residual(feedback: ErrorFeedback | None, key: str | None, src: Tensor) -> Residual:
    if not isinstance(feedback, ErrorFeedback) or not isinstance(key, str):
        raise TypeError("mxcomm: error feedback needs both feedback=ErrorFeedback() and key='a name'")
    return feedback._lend((Segment(key, src.numel()),), src.device, feedback._loss_scale())
