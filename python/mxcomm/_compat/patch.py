"""Wraps other packages' functions, if need be as they are imported."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from . import pytorch

P = ParamSpec("P")
R = TypeVar("R")

_undo: list[Callable[[], None]] | None = None


class MissingError(RuntimeError):
    """The installed release of another package lacks a name that mxcomm needs."""


def missing(cause: Exception) -> MissingError:
    """Returns the error for what an adapter ran into as it read another package's private names."""
    return MissingError(f"mxcomm does not work with this release: {cause}")


def need(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise MissingError(f"mxcomm does not work with this release, which lacks {owner.__name__}.{name}")
    return getattr(owner, name)


def fails_closed(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that reads another package's private attributes, which a release may lack."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            raise missing(error) from error

    return guarded


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends a function's or method's calls to `wrapper`, which gets the function and then its arguments."""
    stock, own = need(owner, name), vars(owner).get(name)

    @pytorch.not_compiled
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapped) if type(own) is staticmethod else wrapped)
    if _undo is not None:
        _undo.append(lambda: delattr(owner, name) if own is None else setattr(owner, name, own))


@contextlib.contextmanager
def all_or_none() -> Iterator[Callable[[], None]]:
    """Takes back the block's wrappers if an error ends it. It yields a function that does so later."""
    global _undo
    own: list[Callable[[], None]] = []
    outer, _undo = _undo, own

    def take_back() -> None:
        while own:
            own.pop()()

    try:
        yield take_back
    except BaseException:
        take_back()
        raise
    finally:
        _undo = outer


def before(owner: Any, name: str, first: Callable[..., object]) -> None:
    """Gives `first` the positional arguments of each call."""

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first(*args)
        return stock(*args, **kwargs)

    wrap(owner, name, wrapper)


def after(owner: Any, name: str, then: Callable[..., object]) -> None:
    """Gives `then` the result and the positional arguments of each call."""

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        then(result := stock(*args, **kwargs), *args)
        return result

    wrap(owner, name, wrapper)


def on_import(name: str, then: Callable[[], object]) -> None:
    """Calls `then` once a module has been imported. Importing it just in case would take seconds."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._name = ""
                self._then()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
