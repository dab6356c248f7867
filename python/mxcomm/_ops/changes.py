"""Gathers and broadcasts under the lossless codec delta."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import groups, pytorch, tap
from .._compat.groups import AnyGroup
from .._compat.request import Request
from .._core import prepare
from .._core.call import PreparedCall
from .._core.group import Group, find, member
from .._core.kind import Collective
from .._native import tensors
from .._native.layout import RUNS, Layout
from .._native.plan import BROADCAST
from .._policy import names, settings


@pytorch.not_compiled
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    codec: str = names.DELTA,
) -> dist.Work | None:
    """Is `torch.distributed.broadcast`, and sends only what has changed since the tensor last travelled.

    Every bit arrives. The ranks keep that earlier copy, the base, and find it by a sample of the values.
    Other types than float32, bfloat16 and float16 go to PyTorch. On NCCL the host waits for the root.

    Args:
        codec: "delta", or "none" for PyTorch's own call.
    """
    if not names.is_delta(codec) and names.spelling(codec) != "none":
        raise ValueError(f"mxcomm: a broadcast is exact, and takes the codec delta or none, not {codec!r}")
    if (ranks := find(group)) is None:
        return None
    root = _root(ranks, src, group_src)
    if not names.is_delta(codec) or ranks.link(tensor.device).alone or not suits(tensor):
        return tap.unseen(dist.broadcast, tensor, None, ranks.process_group, async_op, root)  # type: ignore[no-any-return]
    what = Collective("broadcast", BROADCAST, names.DELTA)
    return call_for(ranks, what, tensor, tensor, root)(tensor, tensor, async_op)


def _root(group: Group, src: int | None, group_src: int | None) -> int:
    """Returns the root's rank in the group."""
    members = groups.global_ranks(group.process_group) or range(group.size)
    if (src is None) == (group_src is None):
        raise ValueError("mxcomm: a broadcast needs either src or group_src")
    if src is not None and src in members:
        return members.index(src)
    if group_src is not None and 0 <= group_src < group.size:
        return group_src
    raise ValueError(f"mxcomm: the root {group_src if src is None else src} is not in the group")


def suits(shard: Tensor) -> bool:
    """Says whether the codec takes a call. In a graph's capture the host could not read its lengths."""
    options = settings.current()
    return (
        options.enabled
        and shard.dtype in tensors.DTYPES
        and shard.layout is torch.strided
        and shard.nbytes >= options.min_bytes
        and not pytorch.is_capturing(shard)
    )


def call_for(group: Group, what: Collective, dst: Tensor, src: Tensor, root: int = -1) -> PreparedCall:
    """Returns the call for a broadcast from a root, or with none for a gather."""
    signature = what, root, src.numel(), src.dtype, src.device, settings.version
    if (call := group.calls.get(signature)) is None:
        shards = Layout((), RUNS, [src.numel() * (root in (-1, rank)) for rank in range(group.size)])
        group.remember(signature, call := prepare.prepare(group, what, shards, shards, dst, src))
    return call


def make(request: Request, what: Collective, dst: Tensor, src: Tensor) -> dist.Work | None:
    """Makes a framework's gather or broadcast."""
    request.holds_host = src.is_cuda or not request.async_op
    call = call_for(member(request.group), what, dst, src, request.peer)
    return call(dst, src, request.async_op, None, False, None, request.key)


def read_as_halves(gather: Request) -> None:
    """Lets the codec take a gather of bytes, as FSDP2 makes for mixed types. Any bits pass as bfloat16."""
    shard = gather.first
    if shard.dtype is torch.uint8 and len(gather.dst) == 1 and shard.dim() == 1 and len(shard) % 2 == 0:
        gather.first, gather.whole = shard.view(torch.bfloat16), [gather.dst[0].view(torch.bfloat16)]
        gather.src, gather.dst = [gather.first], gather.whole
