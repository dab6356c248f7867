"""The adapter for FSDP2's `fully_shard`, tested on PyTorch 2.11 to 2.16.

It declares the gathers and reduce-scatters through FSDP's own seam, the comm. Not every release has a comm
for the all-reduce between replicas, so that one is taken from the tap.
"""

import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from . import frames, groups, patch, prefetch, pytorch, reasons, tap
from .frames import Origin
from .request import Contents, Handler, Part, Request, key_of

_OWN = "torch.distributed.fsdp."

allocate: Callable[..., Tensor] | None = None
"""Takes the place of `torch.empty` in FSDP's default comms."""

_is_trained = operator.attrgetter("sharded_param.requires_grad")
_NO_HANDLERS: dict[str, Handler] = {}
_others: Handler | None = None
_why_unnamed = "a unit's parameters have no names"
_rounded: weakref.WeakSet[object] = weakref.WeakSet()
"""The groups of parameters whose gathered copy is rounded."""
_gathering = threading.local()
"""Its `for_pass` is the group that this thread is gathering, if no copy will outlast the pass."""


def parameter_groups(model: nn.Module) -> list[Any]:
    """Returns FSDP's groups of parameters, each of which has its own buffers. A unit may have several."""
    from torch.distributed.fsdp import FSDPModule  # Slow to import, and already loaded by its users.

    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    if not states:
        raise TypeError(f"mxcomm: apply FSDP2's fully_shard to the {type(model).__name__} first")
    found = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return list({id(group): group for unit in found for group in unit if group is not None}.values())


def sharded_parameters(group: Any) -> list[Tensor]:
    return [record.sharded_param for record in group.fsdp_params]


def process_groups(group: Any) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """Returns the ranks that share the parameters out, and those that hold replicas."""
    mesh = group.mesh_info
    return getattr(mesh, "shard_process_group", None), getattr(mesh, "replicate_process_group", None)


def serve(handlers: dict[str, Handler], group: Any, names: dict[Tensor, list[str]]) -> None:
    """Takes a handler by the name of a call, for one group of parameters. It drops any comm for gradients."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    _watch()
    group._reduce_scatter_comm = DefaultReduceScatter()
    for record in group.fsdp_params:
        record._mxcomm_handlers = handlers
        _name(record, names)


def serve_all(handler: Handler, named: Callable[[Iterable[str]], object]) -> None:
    """Gives `handler` the collectives that have no other, and `named` the names in each model."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    def started(_: None, state: Any) -> None:
        global _why_unnamed
        try:
            names = names_by_parameter(root := state._modules[0])
            for group in parameter_groups(root):
                for record in group.fsdp_params:
                    if not hasattr(record, "_mxcomm_handlers"):
                        _name(record, names)
                    named(names.get(record.sharded_param, ()))
        except (AttributeError, TypeError) as error:  # Its parameters stay without names, and so exact.
            _why_unnamed = str(error)

    global _others
    patch.after(FSDPState, "_init_fqns", started)
    _watch()
    _others = handler


def names_by_parameter(model: nn.Module) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _name(record: Any, names: dict[Tensor, list[str]]) -> None:
    record._mxcomm_names = tuple(names.get(record.sharded_param) or [record._module_info.param_name])
    record._mxcomm_contents = {}


def _contents(records: list[Any], key: Any, describe: Callable[[], Contents | str]) -> Contents | str:
    """FSDP leaves out parameters with no gradient, may order the rest by type, and tells a comm neither."""
    if (kept := getattr(records[0], "_mxcomm_contents", None)) is None:
        raise AttributeError(_why_unnamed)
    if (contents := kept.get(key := (key, *map(id, records)))) is None:
        if len(kept) >= 64:  # Experts that go unused in turn make ever new sets.
            kept.clear()
        contents = kept[key] = describe()
    return contents  # type: ignore[no-any-return]


def _part(record: Any) -> Part:
    values, frozen = record.padded_sharded_param_size.numel(), not record.sharded_param.requires_grad
    return Part(values, record._mxcomm_names, len(record._orig_size), frozen)


def _part_after_forward(record: Any) -> Part:
    return _part(record)._replace(values=record._sharded_post_forward_param_data.numel())


@patch.fails_closed
def _gradients(records: list[Any]) -> Contents | str:
    return _contents(records, None, lambda: Contents([list(map(_part, records))]))


@patch.fails_closed
def _weights(records: list[Any]) -> Contents | str:
    if (group := getattr(_gathering, "for_pass", None)) is None:
        return reasons.KEPT
    resharded = group._sharded_state.name == "SHARDED_POST_FORWARD"

    def describe() -> Contents | str:
        if any(hasattr(record._sharded_local_tensor, "fsdp_pre_all_gather") for record in records):
            return reasons.TYPE  # A tensor subclass fills the buffer.
        return Contents([list(map(_part_after_forward if resharded else _part, records))])

    return _contents(records, (resharded, *map(_is_trained, records)), describe)


class _Comm:
    """Stands for one of FSDP's own comms during one call."""

    def __init__(self, given: Any, handler: Handler, records: list[Any]) -> None:
        self._given, self._handler, self._records, self.allocate = given, handler, records, given.allocate
        if allocate is not None and type(given).__name__.startswith("Default"):
            self.allocate = allocate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._given, name)

    def __call__(self, **call: Any) -> dist.Work | None:
        gathers, group = "op" not in call, call["group"]
        request = Request(
            "all_gather" if gathers else "reduce_scatter",
            group,
            [call["output_tensor"]],
            [call["input_tensor"]],
            call.get("async_op", False),
            functools.partial(tap.unseen, self._given, **call),
        )
        if gathers:
            request.key = key_of(self._records[0])
        else:
            request.op, request.factor = call["op"], groups.factor(call["op"], group.size())
        work = self._handler(request, functools.partial(_weights if gathers else _gradients, self._records))
        if gathers:
            self._records[0]._mxcomm_holds_host = request.holds_host
        if gathers and request.encoded:
            _rounded.add(_gathering.for_pass)
        return work


class _ScriptsComm(_Comm):
    """Stands for a comm that the script has given FSDP. The tap shows what that one sends."""

    def __call__(self, **call: Any) -> dist.Work | None:
        with tap.declared(functools.partial(_from_script, self._handler)):
            return self._given(**call)  # type: ignore[no-any-return]


def _from_script(handler: Handler, request: Request) -> dist.Work | None:
    return handler(request, None)


def _handler(records: list[Any], call: str) -> Handler | None:
    own: dict[str, Handler] = getattr(records[0], "_mxcomm_handlers", _NO_HANDLERS) if records else {}
    return own.get(call, _others)


def _with_comm(call: str, place: int, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of FSDP's functions with our comm in the place of its own. The records come first."""
    if len(args) <= place or (handler := _handler(args[0], call)) is None:
        return stock(*args, **kwargs)
    comm = _Comm if type(args[place]).__module__.startswith(_OWN) else _ScriptsComm
    return stock(*args[:place], comm(args[place], handler, args[0]), *args[place + 1 :], **kwargs)


def _reduce(place: int, divisor: int, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def take(request: Request) -> dist.Work | None:
        assert handler is not None
        if not request.caller.startswith(_OWN):
            return _from_script(handler, request)
        if request.factor is None and len(args) > divisor and args[divisor]:  # It is a PREMUL_SUM.
            request.factor = 1 / args[divisor]
        return handler(request, functools.partial(_gradients, args[0]))

    if not args or (handler := _handler(args[0], "all_reduce")) is None:
        return _with_comm("reduce_scatter", place, stock, *args, **kwargs)
    with tap.declared(take):
        return _with_comm("reduce_scatter", place, stock, *args, **kwargs)


def _unshard(stock: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    try:
        for_pass = group._training_state.name != "IDLE" or frames.origin() in (Origin.PASS, Origin.PIPELINE)
        if not for_pass and group in _rounded:  # The script wants to read the parameters.
            group.wait_for_unshard()
            group._to_sharded()
        if group._sharded_state.name == "SHARDED" and group._all_gather_result is None:
            _rounded.discard(group)
        # No backward pass will free this copy, so it is what the script finds in `parameters()`.
        stays = not pytorch.is_training() and (
            not group._reshard_after_forward or group._use_post_forward_mesh
        )
    except AttributeError:
        for_pass = stays = False
    _gathering.for_pass = group if for_pass and not stays else None
    try:
        return stock(group, *args, **kwargs)
    finally:
        _gathering.for_pass = None


@functools.cache
def allow_rounded_weights() -> None:
    """Starts to follow what each gather is for. Until then none is rounded."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    for name in "wait_for_unshard", "_to_sharded":
        patch.need(module.FSDPParamGroup, name)
    patch.wrap(module.FSDPParamGroup, "unshard", _unshard)


def _wait_for_unused_gather(group: Any) -> None:
    """Makes a wait that FSDP means to make, before it frees a prefetch that the backward pass never used.

    In PyTorch 2.11 to 2.14, FSDP gives a CUDA event to a generic stream there, which ignores it. The
    gather can then land in a buffer that the next pass has reused, and any delay of ours makes that likely.
    """
    if (event := getattr(getattr(group, "_all_gather_result", None), "all_gather_event", None)) is not None:
        event.wait()


def _position(function: Callable[..., Any], name: str) -> int:
    if name not in (names := list(inspect.signature(function).parameters)):
        raise patch.MissingError(
            f"mxcomm does not work with this release, whose {function.__name__} has no {name}"
        )
    return names.index(name)


@functools.cache
def _watch() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module

    gather, reduce = patch.need(module, "foreach_all_gather"), patch.need(module, "foreach_reduce")
    gathers = functools.partial(_with_comm, "all_gather", _position(gather, "all_gather_comm"))
    places = _position(reduce, "reduce_scatter_comm"), _position(reduce, "gradient_divide_factor")
    patch.before(module.FSDPParamGroup, "finalize_backward", _wait_for_unused_gather)
    prefetch.watch()
    patch.wrap(module, "foreach_all_gather", gathers)
    patch.wrap(module, "foreach_reduce", functools.partial(_reduce, *places))
