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
        return _together(functools.partial(library().mxcomm_resolve, *arguments), answer)


def domains(stated: str, rank: int, ranks: int, device: torch.device, answer: Answer) -> Choice:
    arguments = stated.encode(errors="surrogateescape"), rank, ranks, tensors.locate(device)[0]
    return _together(functools.partial(library().mxcomm_domains, *arguments), answer)


def label(stated: str, device: torch.device, probe: bool, answer: Answer) -> str:
    """Returns a text that is equal among the ranks of one domain. Only a `probe` finds NVLink cliques."""
    text, platform = ctypes.c_void_p(), tensors.locate(device)[0]
    with asking(answer) as ask:
        name = stated.encode(errors="surrogateescape")
        check(library().mxcomm_label(name, platform, probe, ask, ctypes.byref(text)))
    return take_text(text)


def _together(call: Callable[..., int | None], answer: Answer) -> Choice:
    with asking(answer) as ask:
        return Choice(functools.partial(call, ask), RuntimeError)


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
