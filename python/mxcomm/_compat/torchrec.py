"""What mxcomm knows of TorchRec's inside. Only `mxcomm.torchrec` imports it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import comm_ops, dist_data, shard
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.types import ShardedModule

from . import patch

_REDUCE_SCATTERS = (
    RwPooledEmbeddingDist,
    dist_data.PooledEmbeddingsReduceScatter,
    dist_data.VariableBatchPooledEmbeddingsReduceScatter,
)

is_left_out: Callable[[dist.ProcessGroup], bool] | None = None
"""Is asked before each exchange of an unchanged job, whose trial may leave it to TorchRec."""


def descendants(module: nn.Module) -> Iterator[nn.Module]:
    """Is `modules()`, from which sharded modules hide their parts."""
    yield module
    for child in (*module._modules.values(), *vars(module).get("_output_dists", ())):
        if child is not None:
            yield from descendants(child)


def sharded_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in descendants(model) if isinstance(module, ShardedModule)]


def has_own_codecs(module: Any) -> bool:
    """Says whether a sharder was given codecs, other than those that `set_registry` puts there."""
    registry = module.qcomm_codecs_registry or {}
    return any(not type(codecs).__module__.startswith("mxcomm.") for codecs in registry.values())


def set_registry(module: Any, codecs: dict[str, Any]) -> None:
    """Towers build their exchanges from the registry at first use. Other models may share the old one."""
    module._qcomm_codecs_registry = (module.qcomm_codecs_registry or {}) | codecs


def codec_fields(module: nn.Module) -> dict[str, bool]:
    """Lists where an exchange, or a module that makes one, keeps codecs, and whether each is for a sum."""
    adds = {"_codecs": isinstance(module, _REDUCE_SCATTERS), "_cross_codecs": False, "_intra_codecs": True}
    ours = type(module).__module__.startswith("torchrec.")
    return {field: sums for field, sums in adds.items() if ours and field in vars(module)}


def feature_widths(module: Any) -> tuple[int, ...] | None:
    """Returns the widths of the features in the rows of a module's reduce-scatter, if it knows them."""
    if isinstance(module, RwPooledEmbeddingDist):
        return tuple(module._embedding_dims)
    if hasattr(module, "_intra_codecs"):
        return tuple(module._emb_dim_per_node_per_feature[module._rank // module._intra_pg.size()])
    return None


def divert(name: str, when: type, ours: Callable[..., Any]) -> None:
    """Gives `ours` the calls of one of TorchRec's functions whose codecs are of a type.

    It gets that function, the tensor, and the other arguments by name.
    """
    if not callable(stock := getattr(dist_data, name, None)):
        raise RuntimeError(f"mxcomm does not work with this TorchRec, whose exchanges no longer call {name}")
    first, *names = inspect.signature(stock).parameters

    @functools.wraps(stock)
    def choose(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip([first, *names], args, strict=False)) | kwargs
        if not isinstance(given.get("codecs"), when):
            return stock(*args, **kwargs)
        return ours(stock, given.pop(first), **given)

    setattr(dist_data, name, choose)


def watch(sharded: Callable[[nn.Module], object]) -> None:
    """Gives `sharded` each model that is sharded from now on, or sharded anew."""
    for method in "__init__", "reshard":
        patch.after(DistributedModelParallel, method, lambda _, model, *args: sharded(model))
    patch.after(shard, "_shard_modules", lambda model, *args: sharded(model))


class Request(comm_ops.Request):  # type: ignore[misc]
    """An exchange in flight, on which TorchRec's pipelines can put their backward hooks."""

    def __init__(self, group: dist.ProcessGroup, token: Tensor, wait: Callable[[], Tensor]) -> None:
        super().__init__(group, token.device)
        self.dummy_tensor, self._wait = token, wait

    def _wait_impl(self) -> Tensor:
        return self._wait()


def calling_exchange() -> dist.ProcessGroup | None:
    """Returns the group of the TorchRec collective that called our caller, if any. A codec is not told."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "<listcomp>" and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_globals.get("__name__") != comm_ops.__name__:
        return None
    return frame.f_locals.get("pg") or getattr(frame.f_locals.get("ctx"), "pg", None)
