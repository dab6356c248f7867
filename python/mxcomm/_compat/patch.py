"""Wraps other packages' functions, if need be as they are imported."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import pytorch


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends a function's or method's calls to `wrapper`, which gets the function and then its arguments."""
    if not callable(stock := getattr(owner, name, None)):
        raise RuntimeError(f"mxcomm does not work with this release, which lacks {owner.__name__}.{name}")

    @functools.wraps(stock)
    @pytorch.not_compiled
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapped) if type(vars(owner).get(name)) is staticmethod else wrapped)


def after(owner: Any, name: str, then: Callable[..., object]) -> None:
    """Gives `then` the result and the positional arguments of each call."""

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        then(result := stock(*args, **kwargs), *args)
        return result

    wrap(owner, name, wrapper)


def on_import(name: str, then: Callable[[], None]) -> None:
    """Calls `then` once a module has been imported. Importing it just in case would take seconds."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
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
