"""Makes a call that was meant for PyTorch, with a codec."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import pytorch, tap
from .._compat.tap import Call
from .._core import call as calls
from .._core.group import member
from .._core.kind import Collective
from .._native import tensors
from .._native.codec import Coder, describe
from .._native.layout import RUNS, SEGMENTS, Layout
from .._native.plan import ALL_GATHER, ALL_REDUCE, BUCKET, EXCHANGE, REDUCE_SCATTER
from . import buffers

PATTERNS = {
    "all_reduce": ALL_REDUCE,
    "reduce_scatter": REDUCE_SCATTER,
    "all_gather": ALL_GATHER,
    "all_to_all": EXCHANGE,
}
# On gloo, an end that expects plain values then times out, instead of taking encoded bytes for them.
_ENCODED_TAG = 0x6C000000

_coder = functools.lru_cache(maxsize=1024)(Coder)


def factor(call: Call, premultiplier: float | None) -> float | None:
    """Returns what the sum is multiplied by, or None if the operation is no sum."""
    return {"SUM": 1.0, "AVG": 1 / call.group.size(), "PREMUL_SUM": premultiplier}.get(call.reduction)


def is_encodable(call: Call) -> bool:
    kind = call.first.dtype, call.first.device, torch.strided
    alike = all((t.dtype, t.device, t.layout) == kind for t in (*call.src, *call.dst))
    return alike and kind[0] in tensors.DTYPES and kind[1].type in ("cpu", "cuda")


def collective(
    call: Call, name: str, codec: str, scale: float, shares: buffers.Shares | None = None, **options: Any
) -> dist.Work | None:
    """Takes the options of `call.prepare`. Without `shares`, each rank's values are one row."""
    group, pattern, call.encoded = member(call.group), PATTERNS[call.name], True
    what = Collective(name, BUCKET if shares and pattern == ALL_REDUCE else pattern, codec, scale)
    src = _joined(call.src)
    src = torch.cat([part.detach().reshape(-1) for part in call.src]) if src is None else src
    joined = _joined(call.dst)
    dst = src.new_empty(sum(map(Tensor.numel, call.dst))) if joined is None else joined
    if shares:
        prepared = buffers.prepare(group, what, shares, dst, src, **options)
    else:
        prepared = calls.prepare(group, what, *_layouts(call), dst, src, **options)

    def split() -> None:
        for part, values in zip(call.dst, dst.split([part.numel() for part in call.dst]), strict=True):
            part.data.copy_(values.view(part.shape))

    return calls.launch(
        calls.chain([prepared], split, call.dst) if joined is None else prepared, call.async_op
    )


def values_by_rank(side: list[Tensor], splits: Sequence[int], ranks: int) -> list[int]:
    if len(side) > 1:
        return [part.numel() for part in side]
    if not splits:
        return [side[0].numel() // ranks] * ranks
    row = math.prod(side[0].shape[1:])
    return [rows * row for rows in splits]


def _layouts(call: Call) -> tuple[Layout, Layout]:
    def runs(side: list[Tensor], splits: Sequence[int] = ()) -> Layout:
        sizes = values_by_rank(side, splits, call.group.size())
        if sum(sizes) != (values := sum(map(Tensor.numel, side))):
            raise ValueError(f"mxcomm: this {call.name} cannot split {values} values into {sizes}")
        return Layout((), RUNS, sizes)

    if call.name == "all_to_all":
        return runs(call.src, call.splits[1]), runs(call.dst, call.splits[0])
    whole = (
        Layout((), SEGMENTS, [call.first.numel()], more=[0])
        if call.name == "all_reduce"
        else runs(call.whole)
    )
    return whole, whole


def _joined(parts: list[Tensor]) -> Tensor | None:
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


def encoded_size(call: Call, codec: str) -> int:
    return describe(codec).size(1, call.first.numel())


def message(call: Call, codec: str, step: int) -> dist.Work | None:
    """Sends or receives. The peer's tensor may have another shape."""
    tensor, tag = call.first, call.tag ^ _ENCODED_TAG
    coder = _coder(codec, (tensor.numel(),), tensor.dtype, tensor.device)
    if call.name == "send":
        data = coder.encode(tensor, step, pytorch.raw_stream(tensor))
        work = call.stock(tensors=[data], tag=tag)
        # Until its batch starts, nothing else keeps the allocator from reusing the bytes.
        return tap.follow(work, functools.partial(_keep, data)) if tap.in_batch() else work
    data = torch.empty(encoded_size(call, codec), dtype=torch.uint8, device=tensor.device)

    def decode() -> None:
        if tensors.is_packed(tensor):
            coder.decode(_keep(data), pytorch.raw_stream(tensor), tensor)
        else:
            tensor.data.copy_(coder.decode(_keep(data), pytorch.raw_stream(tensor)).view(tensor.shape))

    if tensors.is_packed(tensor):
        tensors.address(tensor)  # Freed memory is refused.
    return tap.follow(call.stock(tensors=[data], tag=tag), decode)


def _keep(data: Tensor) -> Any:
    if data.is_cuda:
        data.record_stream(torch.cuda.current_stream(data.device))
    return data
