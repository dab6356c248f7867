"""The adapter for FullyShardedDataParallel's flat parameters, tested on PyTorch 2.11 to 2.16."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from . import patch, reasons, tap
from .request import Contents, Describe, Handler, Part, Request, key_of

_prefixes: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()  # by handle, as are these
_contents: weakref.WeakKeyDictionary[object, dict[object, Contents]] = weakref.WeakKeyDictionary()
_rounded: weakref.WeakSet[object] = weakref.WeakSet()
_may_round = False
_why_unnamed = "a unit's parameters have no names"


def serve_all(handler: Handler, named: Callable[[Iterable[str]], object]) -> None:
    """Gives `handler` the collectives of every model, and `named` the names of their parameters."""
    from torch.distributed.fsdp import _flat_param, _runtime_utils

    def hand_over(request: Request, describe: Describe) -> dist.Work | None:
        is_fsdps = request.caller.startswith("torch.distributed.fsdp.")
        return handler(request, describe if is_fsdps else None)

    def gather(stock: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        def take(request: Request) -> dist.Work | None:
            if _is_for_pass(handle):  # `state_dict` and `summon_full_params` gather too seldom for a base.
                request.key = key_of(handle)
            work = hand_over(request, functools.partial(_weights, handle))
            (_rounded.add if request.encoded else _rounded.discard)(handle)
            return work

        with tap.declared(take):
            return stock(handle, *args, **kwargs)

    def reduce(stock: Callable[..., None], state: Any, handle: Any, *args: Any, **kwargs: Any) -> None:
        def take(request: Request) -> dist.Work | None:
            return hand_over(request, functools.partial(_gradients, handle, request.name))

        with tap.declared(take):
            stock(state, handle, *args, **kwargs)

    def started(_: None, state: Any, root: Any) -> None:
        global _why_unnamed
        paths = {module: name for name, module in root.named_modules()}
        try:
            for handle in state._all_handles:
                _prefixes[handle] = paths.get(handle._fully_sharded_module, "")
                _contents.pop(handle, None)
                named(name for names in _names(handle) for name in names)
        except AttributeError as error:  # Its parameters stay without names, and so exact.
            _why_unnamed = str(error)

    patch.after(_runtime_utils, "_share_state_and_init_handle_attrs", started)
    patch.wrap(_runtime_utils, "_reduce_grad", reduce)
    patch.wrap(_runtime_utils, "_reduce_grad_no_shard", reduce)
    patch.wrap(_flat_param.FlatParamHandle, "_all_gather_flat_param", gather)


def allow_rounded_weights() -> None:
    """Starts to drop rounded copies before a script can read them. Until then no gather is rounded."""
    global _may_round
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    patch.need(FlatParamHandle, "reshard")
    patch.wrap(FlatParamHandle, "needs_unshard", _needs_unshard)
    _may_round = True


def _needs_unshard(stock: Callable[[Any], bool], handle: Any) -> bool:
    """A copy can outlast its pass. `state_dict` would save it, and `summon_full_params` write it back."""
    if handle in _rounded and handle._training_state.name == "SUMMON_FULL_PARAMS" and not stock(handle):
        handle.reshard(True)  # After a prefetch the flat parameter points at the copy.
        handle._prefetched = False
    return stock(handle)


def _is_for_pass(handle: Any) -> bool:
    return getattr(getattr(handle, "_training_state", None), "name", "") in ("FORWARD", "BACKWARD_PRE")


@patch.fails_closed
def _weights(handle: Any) -> Contents | str:
    if not _may_round or not _is_for_pass(handle):
        return reasons.KEPT
    flat = handle.flat_param
    trained = [parameter.requires_grad for parameter in flat._params or [flat] * len(flat._fqns)]
    return _kept(handle, tuple(trained), lambda: Contents(_shares(handle, trained)))


@patch.fails_closed
def _gradients(handle: Any, call: str) -> Contents | str:
    def contents() -> Contents:
        shares = _shares(handle, [True] * len(handle.flat_param._fqns))
        if not handle.uses_sharded_strategy:  # It reduces the sum of all micro-batches so far, as DDP does.
            return Contents(shares, weakref.ref(handle.flat_param))
        return Contents([shares[handle.rank]] if call == "all_reduce" else shares)

    return _kept(handle, call, contents)


def _kept(handle: Any, key: object, make: Callable[[], Contents]) -> Contents:
    kept = _contents.setdefault(handle, {})
    return kept.get(key) or kept.setdefault(key, make())


def _names(handle: Any) -> list[tuple[str, ...]]:
    """Returns all names of each parameter."""
    flat, prefix = handle.flat_param, _prefixes.get(handle)
    if prefix is None:
        raise AttributeError(_why_unnamed)
    names = {
        (info.module, info.param_name): [fqn] for info, fqn in zip(flat._param_infos, flat._fqns, strict=True)
    }
    for tied in flat._shared_param_infos:
        names[tied.prim_module, tied.prim_param_name].append(f"{tied.module_name}.{tied.param_name}")
    return [tuple(f"{prefix}.{name}" for name in each) for each in names.values()]


def _shares(handle: Any, trained: list[bool]) -> list[list[Part]]:
    """Returns each rank's share of the flat parameter, which is cut with no regard for its parts."""
    flat, ranks = handle.flat_param, handle.world_size if handle.uses_sharded_strategy else 1
    parameters = zip(_names(handle), flat._shapes, trained, strict=True)
    total = sum(flat._numels_with_padding)
    room = length = -(-total // ranks)
    shares: list[list[Part]] = [[]]
    padding = (*flat._numels_with_padding, length * ranks - total), (*flat._is_padding_mask, True)
    for values, pads in zip(*padding, strict=True):
        names, shape, trains = ((), (0, 0), True) if pads else next(parameters)
        while values:
            if not room:
                shares, room = [*shares, []], length
            shares[-1].append(Part(taken := min(values, room), names, len(shape), not trains))
            values, room = values - taken, room - taken
    return shares
