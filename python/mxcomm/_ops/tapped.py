"""Makes a collective that no adapter has declared, with a codec if the ranks vote for that."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.request import Request
from .._core import control, prepare
from .._core.control import Vote
from .._core.group import Group, member
from .._core.kind import Collective
from .._core.queue import Job
from .._links.link import Check
from .._native import tensors
from .._native.layout import RUNS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE, EXCHANGE, REDUCE_SCATTER

PATTERNS = {
    "all_reduce": ALL_REDUCE,
    "reduce_scatter": REDUCE_SCATTER,
    "all_gather": ALL_GATHER,
    "all_to_all": EXCHANGE,
}


def is_encodable(request: Request) -> bool:
    dtype, device = request.first.dtype, request.first.device
    for tensor in *request.src, *request.dst:
        if tensor.dtype is not dtype or tensor.device != device or tensor.layout is not torch.strided:
            return False
    return dtype in tensors.DTYPES and (request.first.is_cuda or request.first.is_cpu)


def values_by_rank(side: list[Tensor], splits: Sequence[int], ranks: int) -> list[int]:
    if len(side) > 1:
        return [part.numel() for part in side]
    if not splits:
        return [side[0].numel() // ranks] * ranks
    row = math.prod(side[0].shape[1:])
    return [rows * row for rows in splits]


def layouts(request: Request) -> tuple[Layout, Layout] | None:
    """Gives each rank's values one row. Returns None if the sizes do not fit, which is for PyTorch to say."""
    ranks = request.group.size()
    if request.name == "all_reduce":
        return (whole := Layout((), SEGMENTS, [request.first.numel()], more=[0])), whole
    exchanges, found = request.name == "all_to_all", []
    for side, splits in zip((request.dst, request.src), request.splits, strict=True):
        side = side if exchanges else request.whole
        sizes = values_by_rank(side, splits, ranks)
        even = len(side) > 1 or splits or not exchanges or (side[0].dim() and not len(side[0]) % ranks)
        if not even or len(sizes) != ranks or min(sizes) < 0 or sum(sizes) != sum(map(Tensor.numel, side)):
            return None
        found.append(Layout((), RUNS, sizes))
    own = request.src if request.name == "all_gather" else request.dst
    fits = exchanges or own[0].numel() == found[0].sizes[request.group.rank()]
    return (found[1], found[0]) if fits else None


def collective(
    request: Request,
    shapes: tuple[Layout, Layout],
    target: str,
    codec: str,
    own: Vote,
    exact_as: tuple[str, str],
    stock: Callable[[], dist.Work | None],
) -> dist.Work | None:
    """Ranks may run different code, and so class one call differently. Unless they agree, it is exact.

    Args:
        exact_as: the target and the reason under which the report shows the call if it is exact.
        stock: leaves the call to PyTorch.
    """
    group, device, name = member(request.group), request.first.device, f"{target}.{request.name}"
    threaded = group.link(device).threaded
    if not threaded and not control.vote(group, device, own, name):
        return stock()

    assert request.factor is not None
    what = Collective(name, PATTERNS[request.name], codec, request.factor, target=target, check=Check.FIRST)
    src = joined(request.src)
    src = torch.cat([part.detach().reshape(-1) for part in request.src]) if src is None else src
    in_place = joined(request.dst)
    dst = src.new_empty(sum(map(Tensor.numel, request.dst))) if in_place is None else in_place
    call = prepare.prepare(group, what, *shapes, dst, src)
    rounded = exact = call.job(dst, src)
    if threaded:  # An asynchronous call must not wait, so its vote and either outcome are on our thread.
        what = what._replace(
            name=f"{request.name}.exact", codec="none", target=exact_as[0], reason=exact_as[1]
        )
        exact = _exact_job(group, what, shapes, dst, src)

    def job(_: object) -> None:
        (rounded if not threaded or control.vote(group, device, own, name) else exact)(None)
        if in_place is None:
            parts = zip(request.dst, dst.split([part.numel() for part in request.dst]), strict=True)
            with torch.inference_mode():  # The caller's mode does not reach the group's threads.
                for part, values in parts:
                    part.data.copy_(values.view(part.shape))

    results = _as_in_stock_future(request, dst, threaded) if request.async_op else request.dst
    return call.launch(job, results, [src, dst, *request.dst], request.async_op, talks=True)


def _as_in_stock_future(request: Request, dst: Tensor, gloo: bool) -> Sequence[Tensor]:
    """After a gather, gloo's future holds each rank's part and NCCL's the whole, whichever it was given."""
    parts, ranks = request.dst, request.group.size()
    if request.name != "all_gather" or gloo == (len(parts) > 1):
        return parts
    if gloo:
        return dst.detach().chunk(ranks)
    return [dst.view(ranks, *parts[0].shape)] if len({part.shape for part in parts}) == 1 else parts


def _exact_job(
    group: Group, what: Collective, shapes: tuple[Layout, Layout], dst: Tensor, src: Tensor
) -> Job:
    """Moves 16-bit values in pairs, as float32. Only that keeps the bits of codes that look like NaN."""
    if src.itemsize == 4 or what.pattern not in (ALL_GATHER, EXCHANGE):
        return prepare.prepare(group, what, *shapes, dst, src).job(dst, src, forward=False)
    send, recv = (Layout((), RUNS, [(size + 1) // 2 for size in side.sizes]) for side in shapes)
    call = prepare.prepare(group, what, send, recv, like := src.new_empty(0, dtype=torch.float32), like)

    def job(_: object) -> None:
        bits = src.detach().reshape(-1).view(torch.int16)
        parts = bits.split(list(shapes[0].sizes)) if what.pattern == EXCHANGE else [bits]
        pairs = torch.cat([nn.functional.pad(part, (0, len(part) % 2)) for part in parts])
        call.run(arrived := like.new_empty(sum(recv.sizes)), pairs.view(torch.float32))
        padded = arrived.view(torch.int16).split([2 * size for size in recv.sizes])
        bits = torch.cat([part[:size] for part, size in zip(padded, shapes[1].sizes, strict=True)])
        with torch.inference_mode():
            dst.data.view(torch.int16).copy_(bits.view(dst.shape))

    return job


def joined(parts: list[Tensor]) -> Tensor | None:
    """Returns the one tensor that these are, if they lie one after another."""
    first, end = parts[0], parts[0].data_ptr()
    if len(parts) == 1:
        return first
    for part in parts:
        same = part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (same and tensors.is_packed(part) and part.data_ptr() == end):
            return None
        end += part.nbytes
    return first.data.as_strided([sum(map(Tensor.numel, parts))], [1])
