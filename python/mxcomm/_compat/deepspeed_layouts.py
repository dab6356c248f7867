"""Says where the parameters lie in the buffers that DeepSpeed reduces. It uses no name of DeepSpeed's."""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import patch, tap
from .request import Contents, Part, Request

_MOST_LAYOUTS = 2048


class Slice(NamedTuple):
    """Some of a parameter's gradient, or with no parameter padding."""

    parameter: Tensor | None
    start: int
    values: int


def slices_of(
    tensors: Iterable[Tensor], gradients: Iterable[tuple[Tensor, Tensor | None]], padded: bool = False
) -> Iterator[Slice]:
    """Finds out by their addresses which gradients some tensors hold, in order.

    DeepSpeed cuts, merges and reorders gradients in many ways, but always as views.

    Args:
        gradients: are the candidates, each after its parameter.
        padded: the tensors may also hold values that are no parameter's.
    """
    known = {
        gradient.data_ptr(): (parameter, gradient.nbytes)
        for parameter, gradient in gradients
        if gradient is not None and gradient.layout is torch.strided and gradient.numel()
    }
    starts = sorted(known)
    for tensor in tensors:
        at, size = tensor.data_ptr(), tensor.itemsize
        end = at + tensor.nbytes
        while at < end:
            index = bisect.bisect_right(starts, at)
            start = starts[index - 1] if index else 0
            parameter, length = known.get(start, (None, 0))
            if at < start + length:
                stop = min(end, start + length)
                yield Slice(parameter, (at - start) // size, (stop - at) // size)
            elif padded:
                stop = min([end, *starts[index : index + 1]])
                yield Slice(None, 0, (stop - at) // size)
            else:
                raise patch.MissingError("a buffer holds values that are no known parameter's gradient")
            at = stop


@functools.lru_cache(maxsize=_MOST_LAYOUTS)
def in_a_row(parts: tuple[Part, ...]) -> Contents:
    """Returns the contents of an all-reduce's buffer."""
    return Contents([parts])


class Dealt(NamedTuple):
    contents: Contents
    padding: Tensor | None
    """The indices of the buffer's values that are no parameter's."""


@functools.lru_cache(maxsize=_MOST_LAYOUTS)
def dealt(parameters: tuple[Part, ...], ranks: int, device: torch.device) -> Dealt:
    """Describes a reduce-scatter in which each rank's shard holds an equal piece of every parameter."""
    shares: list[list[Part]] = [[] for _ in range(ranks)]
    padding: list[int] = []
    end = 0
    for rank, share in enumerate(shares):
        for parameter in parameters:
            room = -(-parameter.values // ranks)
            real = min(room, max(0, parameter.values - rank * room))
            share += [part for part in (parameter._replace(values=real), Part(room - real)) if part.values]
            padding += range(end + real, end + room)
            end += room
    if not padding:
        return Dealt(Contents(shares[:1]), None)
    return Dealt(Contents(shares), torch.tensor(padding, device=device))


def deals_as_known(scatter: Callable[[list[Tensor]], object], ranks: int, device: torch.device) -> bool:
    """Says whether `dealt` describes the buffer that a function makes. Its collective is not started."""
    buffers: list[Tensor] = []

    def keep(request: Request) -> None:
        buffers.append(request.first)

    # The first parameter is padded on many ranks, and the last on one.
    sizes = ranks + 1, 2 * ranks, 3 * ranks - 1
    sources = torch.arange(1, sum(sizes) + 1, dtype=torch.float32, device=device).split(sizes)
    with tap.declared(keep):
        scatter([source.clone() for source in sources])
    contents, _ = dealt(tuple(Part(size, (str(index),)) for index, size in enumerate(sizes)), ranks, device)
    parts: Sequence[Part] = [part for share in contents.shares for part in share]
    if [len(buffer) for buffer in buffers] != [sum(part.values for part in parts)]:
        return False
    pieces = zip(parts, buffers[0].split([part.values for part in parts]), strict=True)
    real = sorted(((part.names, piece) for part, piece in pieces if part.names), key=lambda pair: pair[0])
    return torch.equal(torch.cat([piece for _, piece in real]).mul(ranks).round(), torch.cat(sources))
