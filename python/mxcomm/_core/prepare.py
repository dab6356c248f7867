"""Prepares a call the first time that it is made: resolves its codec, and has it planned and bound."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import plan as plans
from .._native import tensors
from .._native.layout import Layout
from .._observe import ledger
from .._policy import names, settings
from . import changes, control
from .call import PreparedCall, Stock, checked
from .group import Group
from .kind import Collective, Kind

_MOST_KINDS = 1024


def prepare(
    group: Group,
    what: Collective,
    send: Layout,
    recv: Layout,
    dst: Tensor,
    src: Tensor,
    stock: Stock | None = None,
) -> PreparedCall:
    """Returns the call for tensors of these types, on this device. It is kept, under these arguments."""
    sent = send.words()
    received = sent if recv is send else recv.words()
    signature = what, sent, received, src.dtype, dst.dtype, src.device, settings.version
    if (call := group.calls.get(signature)) is None:
        kind = _kind(group, what, dst, src)
        lend = changes.lender(kind, list(recv.sizes)) if kind.lossless else None
        call = PreparedCall(kind, sent, received, stock, lend)
        (group.remember_exchange if what.pattern <= plans.POOLED else group.remember)(signature, call)
    return call


def start(
    group: Group,
    what: Collective,
    send: Layout,
    recv: Layout,
    dst: Tensor,
    src: Tensor,
    async_op: bool,
    forward: bool = True,
    stock: Stock | None = None,
) -> dist.Work | None:
    """Prepares a call and makes it. An exchange's source may be some columns of a wider matrix."""
    strided = src.layout is torch.strided and not src.is_contiguous()
    if strided and what.pattern <= plans.POOLED and src.dtype in tensors.DTYPES:
        send, src = _in_its_place(send, checked(src))
    return prepare(group, what, send, recv, dst, src, stock)(dst, src, async_op, None, forward)


def observe(group: Group, what: Collective, send: Layout, recv: Layout, src: Tensor) -> None:
    """Shows the statistics a call that is left to PyTorch."""
    src = tensors.packed(checked(src))
    kind = _kind(group, what._replace(codec="none"), src, src)
    assert kind.row is not None
    plan = plans.Plan(kind.requests[False], send.words(), recv.words())
    kind.row.count(ledger.Unencoded(plan, src.itemsize), src)


def _kind(group: Group, what: Collective, dst: Tensor, src: Tensor) -> Kind:
    key = what, src.dtype, dst.dtype, src.device, settings.version
    if (kind := group.kinds.get(key)) is None:
        checked(src), checked(dst)  # Resolving a codec may commit the peers.
        options, device = settings.current(), src.device
        encodes = options.enabled and src.dtype in tensors.DTYPES
        lossless = what.codec == names.DELTA and what.pattern in (plans.ALL_GATHER, plans.BROADCAST)
        policy = None if lossless else control.policy(group, what.codec if encodes else "none", device)
        kind = Kind(group, what, (src.dtype, dst.dtype), device, options, policy)
        kind.find_domains = functools.partial(control.find_domains, statement=settings.statements)
        call, name = plans.STOCK_NAMES[what.pattern], "" if what.reason else what.name
        kind.row = ledger.row(group.process_group, device, what.target, call, what.codec, what.reason, name)
        if len(group.kinds) >= _MOST_KINDS:
            group.kinds.clear()
        group.kinds[key] = kind
    return kind


def _in_its_place(send: Layout, src: Tensor) -> tuple[Layout, Tensor]:
    """Lets the kernels read some columns of a matrix where they lie."""
    if src.dim() != 2 or src.stride(1) != 1 or src.stride(0) < src.shape[1]:
        return send, src
    (rows, cols), stride = src.shape, src.stride(0)
    return send._replace(stride=stride), src.detach().as_strided([(rows - 1) * stride + cols], [1])
