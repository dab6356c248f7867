"""The adapter for Megatron-core's tensor, pipeline and expert parallelism, tested on 0.21.0.

The same groups and the same autograd functions carry activations, and also logits, router probabilities and
counts. So a call is named as activations only if a layer that is listed here has applied a function that is
listed here. The function's context takes that name to backward, which runs on another thread.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from . import meshes, named, patch, tap
from .request import Request

TP, PP, EP = "tp", "pp", "ep"

Rename = Callable[[str, Request], str]
"""Returns the target for a call that carries a dimension's activations."""

_Test = Callable[[Tensor, object], bool]
"""Says whether a function's input is activations, given the layer's. All ranks get the same answer."""

_NARROWEST = 16  # A narrower output is a score or a value, and no hidden state.


def _is_wide(tensor: Tensor, _: object) -> bool:
    return tensor.dim() >= 2 and tensor.shape[-1] >= _NARROWEST


def _is_given(tensor: Tensor, given: object) -> bool:
    """The router's probabilities travel beside the tokens, and can have their shape."""
    return tensor is given


def _is_like_given(tensor: Tensor, given: object) -> bool:
    """The experts' outputs may change their type before they travel."""
    return isinstance(given, Tensor) and tensor.dim() == 2 and tensor.shape[1:] == given.shape[1:]


_MOE = "transformer.moe."
_LAYERS: list[tuple[str, str, str, _Test]] = [
    ("tensor_parallel.layers.ColumnParallelLinear", "forward", TP, _is_wide),
    ("tensor_parallel.layers.RowParallelLinear", "forward", TP, _is_wide),
    ("tensor_parallel.layers.VocabParallelEmbedding", "forward", TP, _is_wide),
    ("models.common.embeddings.language_model_embedding.LanguageModelEmbedding", "forward", TP, _is_wide),
    (f"{_MOE}shared_experts.SharedExpertMLP", "pre_forward_comm", TP, _is_wide),
    (f"{_MOE}shared_experts.SharedExpertMLP", "post_forward_comm", TP, _is_wide),
    (f"{_MOE}token_dispatcher.MoEAllGatherTokenDispatcher", "token_dispatch", EP, _is_given),
    (f"{_MOE}token_dispatcher.MoEAllGatherTokenDispatcher", "token_combine", EP, _is_like_given),
    (f"{_MOE}token_dispatcher.MoEAlltoAllTokenDispatcher", "token_dispatch", EP, _is_given),
    (f"{_MOE}token_dispatcher.MoEAlltoAllTokenDispatcher", "token_combine", EP, _is_like_given),
    # These two move the tokens among the ranks that share an expert.
    (f"{_MOE}token_dispatcher.MoEAlltoAllTokenDispatcher", "dispatch_postprocess", TP, _is_given),
    (f"{_MOE}token_dispatcher.MoEAlltoAllTokenDispatcher", "combine_preprocess", TP, _is_like_given),
]
# The gather of a column-parallel layer's output is left out, since that is how logits travel.
_FUNCTIONS = [
    "tensor_parallel.layers.LinearWithFrozenWeight",
    "tensor_parallel.layers.LinearWithGradAccumulationAndAsyncCommunication",
    "tensor_parallel.mappings._AllToAll",
    "tensor_parallel.mappings._CopyToModelParallelRegion",
    "tensor_parallel.mappings._GatherFromSequenceParallelRegion",
    "tensor_parallel.mappings._ReduceFromModelParallelRegion",
    "tensor_parallel.mappings._ReduceScatterToSequenceParallelRegion",
    "tensor_parallel.mappings._ScatterToModelParallelRegion",
    "tensor_parallel.mappings._ScatterToSequenceParallelRegion",
]
_DESCRIPTIONS = {
    "DATA_PARALLEL_GROUP": "dp",
    "DATA_PARALLEL_GROUP_WITH_CP": "dp",
    "INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "dp",
    "TENSOR_MODEL_PARALLEL_GROUP": TP,
    "PIPELINE_MODEL_PARALLEL_GROUP": PP,
    "EXPERT_MODEL_PARALLEL_GROUP": EP,
    "EXPERT_TENSOR_PARALLEL_GROUP": "expert_tp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "tp_ep",
    "MODEL_PARALLEL_GROUP": "tp_pp",
    "EMBEDDING_GROUP": "tied",
}
# A script can give the layers groups of its own making, which have no description.
_ATTRIBUTES = {"tp_group": TP, "pp_group": PP, "ep_group": EP, "tp_ep_group": "tp_ep"}


class _Layer(NamedTuple):
    dimension: str
    test: _Test
    given: object


class _Thread(threading.local):
    layer: _Layer | None = None


_thread = _Thread()


def claim(group: object, name: str) -> None:
    """Keeps exact all calls of a group that the adapter does not name, and names the group in the report."""
    if isinstance(group, dist.ProcessGroup) and group not in meshes.claimed:
        meshes.claimed.add(group)
        if not meshes.names.get(group):
            meshes.names[group] = [name]


def name_all(rename: Rename) -> None:
    """Makes targets of the calls that carry activations or their gradients."""
    from megatron.core import parallel_state

    patch.after(parallel_state, "create_group", _made)
    for path, method, dimension, test in _LAYERS:
        patch.wrap(_class(path), method, functools.partial(_run_layer, dimension, test))
    for function in map(_class, _FUNCTIONS):
        take = functools.partial(_take, rename, function.__module__)
        patch.wrap(function, "forward", functools.partial(_forward, take))
        patch.wrap(function, "backward", _apply)
    patch.wrap(_class("pipeline_parallel.p2p_communication.P2PCommunicator"), "_communicate", _communicate)


def _class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return patch.need(importlib.import_module(f"megatron.core.{module}"), name)


def _made(group: object, *_: object) -> None:
    if name := _DESCRIPTIONS.get(getattr(group, "group_desc", "")):
        claim(group, name)


def _claim_groups_of(owner: object) -> None:
    attributes = vars(owner)
    for attribute, name in _ATTRIBUTES.items():
        claim(attributes.get(attribute), name)


def _run_layer(
    dimension: str, test: _Test, stock: Callable[..., Any], layer: object, /, *args: Any, **kwargs: Any
) -> Any:
    _claim_groups_of(layer)
    outer, _thread.layer = _thread.layer, _Layer(dimension, test, args[0] if args else None)
    try:
        return stock(layer, *args, **kwargs)
    finally:
        _thread.layer = outer


def _forward(
    take: Callable[[str, Request], dist.Work | None], stock: Callable[..., Any], ctx: Any, /, *args: Any
) -> Any:
    tensor, layer = next((each for each in args if isinstance(each, Tensor)), None), _thread.layer
    if layer is not None and tensor is not None and layer.test(tensor, layer.given):
        ctx.mxcomm_taker = functools.partial(take, layer.dimension)
    return _apply(stock, ctx, *args)


def _apply(stock: Callable[..., Any], ctx: Any, /, *args: Any) -> Any:
    if (taker := getattr(ctx, "mxcomm_taker", None)) is None:
        return stock(ctx, *args)
    with tap.declared(taker):
        return stock(ctx, *args)


def _take(rename: Rename, module: str, dimension: str, request: Request) -> dist.Work | None:
    """A function can also call on other modules, to gather a sharded weight or to recompute its input."""
    if request.caller != module:
        return tap.pass_on(request)
    with named.traffic(rename(dimension, request)):
        return tap.pass_on(request)


def _communicate(stock: Callable[..., Any], stages: object, /, *args: Any, **kwargs: Any) -> Any:
    """Both ends of each message are in here. Shapes travel too, but as integers, which no codec takes."""
    _claim_groups_of(stages)
    with named.traffic(PP):
        return stock(stages, *args, **kwargs)
