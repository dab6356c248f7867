"""What plans depend on, and ranks may have to find out together: codecs and domains."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import tensors
from .codec import c_name
from .library import Ask, Handle, check, library, take_text

Answer = Callable[[str, str], str]
"""Takes the questions that cmd/libmxcomm/resolver.go lists."""


class Choice(Handle):
    """A policy, which gives each message its codec; or a group's domains."""

    def __init__(self, make: Callable[[Any], int | None], kind: type[Exception]) -> None:
        handle = ctypes.c_uint64()
        check(make(ctypes.byref(handle)), kind)
        self.handle = handle.value


@functools.lru_cache(maxsize=1024)
def fixed(codec: str) -> Choice:
    return Choice(functools.partial(library().mxcomm_fixed, c_name(codec)), ValueError)


def check_name(name: str) -> None:
    check(library().mxcomm_check_name(c_name(name)), ValueError)


class Resolver(Handle):
    """What one group has found out about its hardware."""

    def __init__(self, plan_file: bytes) -> None:
        self.handle = library().mxcomm_resolver(plan_file)

    def resolve(self, name: str, rank: int, ranks: int, device: torch.device, answer: Answer) -> Choice:
        tensors.follow_threads()
        arguments = self.handle, c_name(name), rank, ranks, *tensors.locate(device)
        with asking(answer) as ask:
            return Choice(functools.partial(library().mxcomm_resolve, *arguments, ask), RuntimeError)


class Domains(Choice):
    """The sets of a group's ranks that a fast link joins."""

    def __init__(self, stated: str, rank: int, ranks: int, device: torch.device, answer: Answer) -> None:
        """Finds them. All ranks call it together."""
        numbers = (ctypes.c_int64 * ranks)()
        arguments = stated.encode(errors="surrogateescape"), rank, ranks, tensors.locate(device)[0]
        with asking(answer) as ask:
            super().__init__(
                functools.partial(library().mxcomm_domains, *arguments, ask, numbers), RuntimeError
            )
        members: list[list[int]] = [[] for _ in range(max(numbers) + 1)]
        for member, number in enumerate(numbers):
            members[number].append(member)
        self.members = tuple(map(tuple, members))
        """The ranks of each domain. The domains are in the order of their first ranks."""

    def have_rails(self) -> bool:
        """Says whether there are several domains of several ranks, all of one size."""
        sizes = set(map(len, self.members))
        return len(self.members) > 1 and len(sizes) == 1 and sizes != {1}


def label(stated: str, device: torch.device, probe: bool, answer: Answer) -> str:
    """Returns a text that is equal among the ranks of one domain. Only a `probe` finds NVLink cliques."""
    text, platform = ctypes.c_void_p(), tensors.locate(device)[0]
    with asking(answer) as ask:
        name = stated.encode(errors="surrogateescape")
        check(library().mxcomm_label(name, platform, probe, ask, ctypes.byref(text)))
    return take_text(text)


@contextlib.contextmanager
def asking(answer: Answer) -> Iterator[Any]:
    answers: list[ctypes.Array[ctypes.c_char]] = []
    failures: list[BaseException] = []

    def ask(question: bytes, text: bytes) -> int | None:
        try:
            answers[:] = [ctypes.create_string_buffer(answer(question.decode(), text.decode()).encode())]
        except BaseException as error:  # It cannot pass through the library.
            failures.append(error)
            return None
        return ctypes.addressof(answers[0])

    try:
        yield Ask(ask)
    finally:
        if failures:
            raise failures[0] from None
