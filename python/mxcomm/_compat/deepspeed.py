"""The adapter for DeepSpeed's plain data parallelism and for ZeRO 1, 2 and 3, tested on DeepSpeed 0.20.4.

Each wrapped function makes one kind of collective. Its arguments are read only once such a call comes, so
that a release which has changed them costs the compression, and not the job.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import deepspeed_layouts as layouts
from . import patch, reasons, tap
from .request import Contents, Handler, Part, Request, key_of

_CHANGED = AttributeError, TypeError, LookupError
_names = WeakIdKeyDictionary()  # by parameter
_reduced = WeakIdKeyDictionary()  # the slices that an engine or optimizer has reduced since its last step
_flat_keys = WeakIdKeyDictionary()  # by the flat buffer of a group of parameters


class Engine(NamedTuple):
    """What the script has asked of an engine."""

    names: list[str]
    gathers_weights: bool
    quantizes: list[str]
    """The settings by which DeepSpeed compresses some traffic by itself."""


class Listener(NamedTuple):
    serve: Handler
    leave: Callable[[Request, str], dist.Work | None]
    """Leaves a call to PyTorch, for a reason."""
    unknown: Callable[[Exception], object]
    started: Callable[[Engine], object]


def serve_all(listener: Listener) -> None:
    """Gives `listener` the collectives of every engine's gradients and weights."""
    from deepspeed.runtime import engine, utils
    from deepspeed.runtime.zero import (
        partition_parameters,
        partitioned_param_coordinator,
        stage3,
        stage_1_and_2,
    )

    def started(_: None, engine: Any, *__: object) -> None:
        try:
            found = _study(engine)
        except _CHANGED as error:  # Its parameters stay without names, and so exact.
            listener.unknown(patch.missing(error))
        else:
            listener.started(found)

    reductions, gathers = (functools.partial(each, listener) for each in (_reductions, _gathers))
    zero3 = stage3.DeepSpeedZeroOptimizer_Stage3
    coordinator = partitioned_param_coordinator.PartitionedParameterCoordinator
    patch.after(engine.DeepSpeedEngine, "__init__", started)
    patch.after(engine.DeepSpeedEngine, "_take_model_step", _stepped)
    patch.wrap(engine.DeepSpeedEngine, "allreduce_bucket", reductions(_plain_bucket))
    patch.wrap(stage_1_and_2.DeepSpeedZeroOptimizer, "allreduce_bucket", reductions(_zero_bucket))
    patch.wrap(stage_1_and_2.DeepSpeedZeroOptimizer, "gradient_reduction_w_predivide", reductions(_zero_flat))
    patch.wrap(zero3, f"_{zero3.__name__}__avg_scatter_contiguous_grads", reductions(_zero3_flat))
    patch.wrap(zero3, f"_{zero3.__name__}__avg_scatter_grads", reductions(_zero3_dealt, _quantizes_gradients))
    patch.wrap(utils, "all_gather_into_tensor_dp_groups", gathers(_flat_key))
    patch.wrap(coordinator, f"_{coordinator.__name__}__all_gather_params_", gathers(_fetch_key))
    patch.wrap(partition_parameters.Init, "_all_gather", gathers(_persistent_key))


def _study(engine: Any) -> Engine:
    stage, names = engine.zero_optimization_stage(), dict[Tensor, tuple[str, ...]]()
    settings = "zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"
    quantizes = [name for name in settings if stage == 3 and getattr(engine, name)()]
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        names[parameter] = (*names.get(parameter, ()), name)
    found = Engine(
        [name for each in names.values() for name in each],
        stage > 0 or _has_float32_gradients(engine),
        quantizes + [type(engine.basic_optimizer).__name__] * _is_one_bit(engine),
    )
    # An optimizer may also have parameters from outside the model, which no pattern can match.
    for group in getattr(engine.optimizer, "bit16_groups", ()) or getattr(
        engine.optimizer, "fp16_groups", ()
    ):
        names = dict.fromkeys(group, ("",)) | names
    _names.update(names)
    return found


def _has_float32_gradients(engine: Any) -> bool:
    """The bf16 optimizer keeps those, in one flat buffer for each group. It shards as ZeRO-1 does."""
    return hasattr(engine.optimizer, "get_grads_for_reduction")


def _is_one_bit(engine: Any) -> bool:
    """Earlier releases have such optimizers, whose warm-up needs exact gradients."""
    return ".onebit." in type(engine.basic_optimizer).__module__


def _stepped(_: None, engine: Any, *__: object) -> None:
    for owner in engine, getattr(engine, "optimizer", None):
        if owner is not None:
            _reduced.pop(owner, None)


def _reductions(
    listener: Listener, describe: Callable[..., Contents | str], is_own: Callable[[Any], bool] | None = None
) -> Callable[..., Any]:
    """Returns the wrapper of a method that reduces gradients.

    Args:
        describe: gets a request, and then the method's arguments.
        is_own: says whether DeepSpeed compresses the method's traffic by itself.
    """

    def wrapper(stock: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        def contents(request: Request) -> Contents | str:
            try:
                return describe(request, owner, *args, **kwargs)
            except _CHANGED as error:
                raise patch.missing(error) from error

        def take(request: Request) -> dist.Work | None:
            if is_own is not None and is_own(owner):
                return listener.leave(request, reasons.HOOK)
            if request.name not in ("all_reduce", "reduce_scatter", "reduce"):
                return listener.leave(request, reasons.UNKNOWN)
            return listener.serve(request, functools.partial(contents, request))

        with tap.declared(take):
            return stock(owner, *args, **kwargs)

    return wrapper


def _plain_bucket(_: Request, engine: Any, bucket: list[Tensor], *__: Any, **___: Any) -> Contents | str:
    if _is_one_bit(engine):
        return reasons.HOOK
    if not _has_float32_gradients(engine):
        return _in_a_row(layouts.slices_of(bucket, ((p, p.grad) for p in engine.module.parameters())), engine)
    groups = zip(engine.optimizer.bf16_groups, engine.optimizer.fp32_groups_gradients, strict=False)
    gradients = (pair for group in groups for pair in zip(*group, strict=False))
    return _in_a_row(layouts.slices_of(bucket, gradients, padded=True), engine)


def _zero_bucket(
    _: Request,
    optimizer: Any,
    bucket: list[Tensor],
    communication_data_type: torch.dtype,
    *__: Any,
    **___: Any,
) -> Contents | str:
    waiting = optimizer.ipg_buckets[communication_data_type]
    parameters = (optimizer.bit16_groups[entry[0]][entry[1]] for entry in waiting.params)
    slices = layouts.slices_of(bucket, zip(parameters, waiting.grads, strict=False))
    # Otherwise ZeRO clears each gradient once it has been reduced, and keeps the running sum apart.
    return _in_a_row(slices, optimizer if optimizer.use_grad_accum_attribute else None)


def _zero_flat(
    request: Request, optimizer: Any, tensor: Tensor, communication_data_type: torch.dtype
) -> Contents | str:
    return _zero_bucket(request, optimizer, [tensor], communication_data_type)


def _zero3_flat(
    _: Request, optimizer: Any, buffer_to_reduce: Tensor, communication_data_type: torch.dtype
) -> Contents | str:
    gradients = ((p, p.grad) for p in optimizer.ipg_buckets[communication_data_type].params)
    return _in_a_row(layouts.slices_of([buffer_to_reduce], gradients), None)


def _in_a_row(found: Iterable[layouts.Slice], accumulator: object) -> Contents | str:
    """With an `accumulator`, the result of a reduction stays in the gradients until its next step.

    DeepSpeed reduces those once a step, unless the script runs more backward passes than it has announced.
    Rounding the running sum at each would lose its small terms.
    """
    slices = list(found)
    if accumulator is not None:
        earlier = _reduced.setdefault(accumulator, set())
        these = {(id(each.parameter), each.start) for each in slices if each.parameter is not None}
        again = not earlier.isdisjoint(these)
        earlier |= these
        if again:
            return reasons.REDUCED
    return layouts.in_a_row(tuple(_part(each.parameter, each.values) for each in slices))


def _part(parameter: Tensor | None, values: int) -> Part:
    names = () if parameter is None else _names.get(parameter)
    if names is None:
        raise patch.MissingError("a parameter was not in the model when its engine was made")
    return Part(values, names)


def _quantizes_gradients(optimizer: Any) -> bool:
    return getattr(optimizer, "all2all_process_group", None) is not None


def _zero3_dealt(request: Request, _: Any, params_to_reduce: list[Any], *__: Any, **___: Any) -> Contents:
    """Also clears the padding, which is unwritten memory and would count in the sampled error."""
    buffer, parameters = request.first, tuple(_part(p, p.ds_numel) for p in params_to_reduce)
    contents, padding = layouts.dealt(parameters, request.group.size(), buffer.device)
    length = request.group.size() * sum(part.values for part in contents.shares[0])
    if request.name != "reduce_scatter" or buffer.shape != (length,) or not _deals_as_known(request):
        raise patch.MissingError("mxcomm does not know how this release of ZeRO-3 packs its gradients")
    if padding is not None:
        buffer.index_fill_(0, padding, 0)
    return contents


_deals: dict[int, bool] = {}  # by the number of ranks


def _deals_as_known(request: Request) -> bool:
    """Clearing the wrong values would destroy gradients, so the packing is tried once on known ones."""
    if (ranks := request.group.size()) not in _deals:
        from deepspeed.runtime.zero.stage3 import reduce_scatter_coalesced

        scatter = functools.partial(reduce_scatter_coalesced, group=request.group)
        _deals[ranks] = layouts.deals_as_known(scatter, ranks, request.first.device)
    return _deals[ranks]


def _gathers(listener: Listener, find_key: Callable[..., int | str]) -> Callable[..., Any]:
    """Returns the wrapper of a function that gathers weights.

    Args:
        find_key: gets a request, its place among the function's, and then the function's arguments. It
            returns the key, or the reason why the call is left to PyTorch.
    """

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        order = itertools.count()

        def take(request: Request) -> dist.Work | None:
            if request.name != "all_gather":  # ZeRO-3 can fetch weights by an all-reduce.
                return listener.leave(request, reasons.NO_DELTA)
            try:
                key = find_key(request, next(order), *args, **kwargs)
            except _CHANGED as error:
                listener.unknown(patch.missing(error))
                key = reasons.UNKNOWN
            if isinstance(key, str):
                return listener.leave(request, key)
            request.key = key
            return listener.serve(request, lambda: reasons.KEPT)  # No codec may round them.

        with tap.declared(take):
            return stock(*args, **kwargs)

    return wrapper


class _Owner:
    """Holds a buffer's key, since a checkpoint would save an attribute of the tensor itself."""


def _flat_key(request: Request, *_: Any, **__: Any) -> int:
    return key_of(_flat_keys.setdefault(request.dst[0], _Owner()))


def _fetch_key(
    _: Request, place: int, __: Any, params: Iterable[Any], forward: bool, quantize: bool = False
) -> int | str:
    return reasons.HOOK if quantize else _key_of_packed(params, place)


def _persistent_key(
    _: Request, place: int, __: Any, param_list: list[Any], *___: Any, **____: Any
) -> int | str:
    """Small parameters are gathered after each step. Others come here too seldom for a base."""
    return _key_of_packed(param_list, place) if all(p.ds_persist for p in param_list) else reasons.KEPT


def _key_of_packed(parameters: Iterable[Any], place: Hashable) -> int:
    """ZeRO-3 may pack its parameters in ever new ways, so no table holds these keys. None is `key_of`'s."""
    return hash((frozenset(parameter.ds_id for parameter in parameters), place)) % 2**62 + 2**62
