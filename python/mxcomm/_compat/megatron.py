"""The adapter for Megatron-core's DDP and distributed optimizer, tested on 0.21.0.

Both keep parameters and gradients in flat buckets, which they reduce and gather in place.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from . import megatron_layers, patch, reasons, tap
from .request import Contents, Handler, Part, Request, key_of

_TIED = "embedding.word_embeddings.weight", "output_layer.weight"


class _Bucket:
    """What is known of one of Megatron's buckets of gradients."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._contents: dict[tuple[int, int, int], Contents] = {}
        self.reduced_on: set[str] = set()
        """The names of the groups that have reduced it since it was cleared."""

    def contents(self, start: int, values: int, ranks: int) -> Contents:
        """Describes a run of the bucket that is cut into equal shares, with no regard for its parts."""
        if (key := (start, values, ranks)) not in self._contents:
            length = values // ranks
            self._contents[key] = Contents([self._run(start + r * length, length) for r in range(ranks)])
        return self._contents[key]

    def _run(self, start: int, length: int) -> list[Part]:
        run, end = [], 0
        for part in self._parts:
            begin, end = end, end + part.values
            if (shared := min(end, start + length) - max(begin, start)) > 0:
                run.append(part._replace(values=shared))
        return run


_buckets: weakref.WeakKeyDictionary[object, _Bucket] = weakref.WeakKeyDictionary()


def serve_all(
    handler: Handler,
    named: Callable[[Iterable[str]], object],
    will_gather: Callable[[], object],
    unknown: Callable[[Exception], object],
) -> None:
    """Gives `handler` the collectives of every model's buckets, and `named` the names of their parameters.

    Args:
        will_gather: is called when a model is made whose weights the optimizer shards.
        unknown: is told why a model's buckets cannot be read. Their gradients then stay exact.
    """
    from megatron.core.distributed import distributed_data_parallel, param_and_grad_buffer

    def made(_: None, model: Any, *args: Any) -> None:
        try:
            named(_learn(model))
            shards_weights = model.ddp_config.use_distributed_optimizer
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            unknown(patch.missing(error))
        else:
            if shards_weights:
                will_gather()

    def declare(take: Callable[[Handler, Any, Request], dist.Work | None]) -> Callable[..., Any]:
        def wrapper(stock: Callable[..., Any], bucket_group: Any, *args: Any, **kwargs: Any) -> Any:
            with tap.declared(functools.partial(take, handler, bucket_group)):
                return stock(bucket_group, *args, **kwargs)

        return wrapper

    bucket_group = patch.need(param_and_grad_buffer, "_ParamAndGradBucketGroup")
    patch.after(patch.need(distributed_data_parallel, "DistributedDataParallel"), "__init__", made)
    patch.wrap(bucket_group, "start_grad_sync", declare(_reduce))
    patch.wrap(bucket_group, "start_param_sync", declare(_gather))
    patch.after(patch.need(param_and_grad_buffer, "_ParamAndGradBuffer"), "reset", _cleared)


def _learn(model: Any) -> list[str]:
    """Notes the layout of a model's buckets, and returns the names of its parameters."""
    names, found = _names(model.module), {}
    for name, buffers in ("dp", model.buffers), ("expert_dp", model.expert_parallel_buffers):
        for buffer in buffers:
            megatron_layers.claim(buffer.data_parallel_group, name)
            for bucket in buffer.buckets:
                found[bucket] = _Bucket(_parts(buffer, bucket, names))
    _buckets.update(found)
    return [name for each in names.values() for name in each]


def _names(model: nn.Module) -> dict[Tensor, list[str]]:
    """Returns all names of each parameter. Megatron gives a tied head only one, by its stage."""
    names: dict[Tensor, list[str]] = {}
    tied = any(getattr(module, "share_embeddings_and_output_weights", False) for module in model.modules())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
        for own, other in (_TIED, _TIED[::-1]) if tied else ():
            if f".{name}".endswith(f".{own}"):
                names[parameter].append(name.removesuffix(own) + other)
    return names


def _parts(buffer: Any, bucket: Any, names: dict[Tensor, list[str]]) -> list[Part]:
    """The places come from the buffer's map, since in 0.16 the bucket's own leaves the padding out."""
    parts, done = list[Part](), bucket.offset
    for parameter in sorted(bucket.params_list, key=lambda each: buffer.param_index_map[each][0]):
        start, end, _ = buffer.param_index_map[parameter]
        parts += Part(start - done), Part(end - start, tuple(names[parameter]), parameter.dim())
        done = end
    parts.append(Part(bucket.offset + bucket.grad_data.numel() - done))
    if any(part.values < 0 for part in parts):
        raise ValueError("parameters overlap, or lie outside their bucket")
    return [part for part in parts if part.values]


def _cleared(_: None, buffer: Any) -> None:
    for bucket in getattr(buffer, "buckets", ()):
        if bucket in _buckets:
            _buckets[bucket].reduced_on.clear()


def _find(bucket_group: Any, data: str, tensor: Tensor) -> tuple[Any, int] | None:
    """Returns the bucket whose gradients or parameters hold a tensor, and the place of its first value."""
    for bucket in getattr(bucket_group, "buckets", ()):
        whole = getattr(bucket, data, None)
        if isinstance(whole, Tensor) and whole.dtype is tensor.dtype and tensor.is_contiguous():
            offset = tensor.data_ptr() - whole.data_ptr()
            if 0 <= offset <= whole.nbytes - tensor.nbytes:
                return bucket, offset // tensor.itemsize
    return None


def _gather(handler: Handler, bucket_group: Any, request: Request) -> dist.Work | None:
    is_whole = request.name == "all_gather" and len(request.dst) == 1
    if not is_whole or (found := _find(bucket_group, "param_data", request.dst[0])) is None:
        return tap.pass_on(request)
    request.key = key_of(*found)
    return handler(request, lambda: reasons.KEPT)  # The gathered copy is the model's only one.


def _reduce(handler: Handler, bucket_group: Any, request: Request) -> dist.Work | None:
    if request.name not in ("all_reduce", "reduce_scatter", "all_to_all") or len(request.src) != 1:
        return tap.pass_on(request)
    found = _find(bucket_group, "grad_data", request.first)
    if found is None or (bucket := _buckets.get(found[0])) is None:
        return tap.pass_on(request)

    # A script that synchronizes after each micro-batch sends the sum so far, which must be rounded only once.
    again = request.group.group_name in bucket.reduced_on
    bucket.reduced_on.add(request.group.group_name)
    run = found[1], request.first.numel(), 1 if request.name == "all_reduce" else request.group.size()

    def describe() -> Contents | str:
        return reasons.REDUCED if again else bucket.contents(*run)

    if request.name != "all_to_all":
        return handler(request, describe)
    if not request.caller.endswith(".reduce_scatter_with_fp32_accumulation") or any(request.splits):
        return tap.pass_on(request)

    # Megatron will add up the rows that arrive in float32. Our reduce-scatter adds in float32 too, so its
    # result can be one row, and the others zero.
    rows, rank = request.dst[0].view(request.group.size(), -1), request.group.rank()
    summed = Request(
        "reduce_scatter", request.group, [rows[rank]], request.src, request.async_op, request.stock
    )
    work = handler(summed, describe)
    if summed.encoded:
        rows[:rank].zero_()
        rows[rank + 1 :].zero_()
    return work
