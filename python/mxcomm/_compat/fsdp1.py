"""FullyShardedDataParallel's flat parameters, and the moments at which it sends them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from . import patch, tap
from .fsdp import Buffer, Server, Shard

_prefixes: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()  # by handle, as are these
_shares: weakref.WeakKeyDictionary[object, list[list[Shard]]] = weakref.WeakKeyDictionary()
_rounded: weakref.WeakSet[object] = weakref.WeakSet()


def serve(server: Server) -> None:
    """Gives `server` the collectives of every model."""
    from torch.distributed.fsdp import _flat_param, _runtime_utils

    def gather(stock: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        def take(call: tap.Call) -> dist.Work | None:
            work = server(
                call, Buffer(_cut(handle), handle._training_state.name in ("FORWARD", "BACKWARD_PRE"))
            )
            (_rounded.add if call.encoded else _rounded.discard)(handle)
            return work

        with tap.claim(take):
            return stock(handle, *args, **kwargs)

    def reduce(stock: Callable[..., None], state: Any, handle: Any) -> None:
        def take(call: tap.Call) -> dist.Work | None:
            shares = _cut(handle)
            own = call.name == "all_reduce" and handle.uses_sharded_strategy
            return server(call, Buffer([shares[handle.rank]] if own else shares))

        with tap.claim(take):
            stock(state, handle)

    patch.after(_runtime_utils, "_share_state_and_init_handle_attrs", _name)
    patch.wrap(_runtime_utils, "_reduce_grad", reduce)
    patch.wrap(_runtime_utils, "_reduce_grad_no_shard", reduce)
    patch.wrap(_flat_param.FlatParamHandle, "_all_gather_flat_param", gather)
    patch.wrap(_flat_param.FlatParamHandle, "needs_unshard", _needs_unshard)


def _name(_: None, state: Any, root: Any) -> None:
    paths = {module: name for name, module in root.named_modules()}
    for handle in state._all_handles:
        _prefixes[handle] = paths.get(handle._fully_sharded_module, "")
        _shares.pop(handle, None)


def _needs_unshard(stock: Callable[[Any], bool], handle: Any) -> bool:
    """A copy can outlast its pass. `state_dict` would save it, and `summon_full_params` write it back."""
    if handle in _rounded and handle._training_state.name == "SUMMON_FULL_PARAMS" and not stock(handle):
        handle._free_unsharded_flat_param()
    return stock(handle)


def _cut(handle: Any) -> list[list[Shard]]:
    """Returns each rank's share of the flat parameter, which is cut with no regard for its parts."""
    if handle not in _shares:
        flat, ranks = handle.flat_param, handle.world_size if handle.uses_sharded_strategy else 1
        parameters = iter(zip(flat._fqns, flat._shapes, strict=True))
        total = sum(flat._numels_with_padding)
        room = length = -(-total // ranks)
        shares: list[list[Shard]] = [[]]
        padding = (*flat._numels_with_padding, length * ranks - total), (*flat._is_padding_mask, True)
        for values, pads in zip(*padding, strict=True):
            name, shape = (None, ()) if pads else next(parameters)
            name = name and f"{_prefixes.get(handle, '')}.{name}"
            while values:
                if not room:
                    shares, room = [*shares, []], length
                shares[-1].append(Shard(None, taken := min(values, room), name, len(shape)))
                values, room = values - taken, room - taken
        _shares[handle] = shares
    return _shares[handle]
