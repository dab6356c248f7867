"""Runs a script under mxcomm, in a PyTorch where one name has changed: renamed.py NAME REPORT SCRIPT..."""

import gc
import runpy
import sys
import types
import warnings

import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import mxcomm

old, report, sys.argv = sys.argv[1], sys.argv[2], sys.argv[3:]
new, packages = "renamed", ("torch.distributed", "torch.nn.parallel")


def renamed(value):
    if isinstance(value, tuple):
        return tuple(map(renamed, value))
    if isinstance(value, types.CodeType):
        fields = "co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts"
        return value.replace(**{field: renamed(getattr(value, field)) for field in fields})
    return new if isinstance(value, str) and value == old else value


warnings.simplefilter("ignore")
for thing in gc.get_objects():
    kind = type(thing)
    if kind is types.FunctionType and str(thing.__module__).startswith(packages):
        thing.__code__ = renamed(thing.__code__)
    elif issubclass(kind, type | types.ModuleType) and old in vars(thing):
        setattr(thing, new, vars(thing)[old])
        delattr(thing, old)

mxcomm.install({"weights": "int8:128", "tp": "int8:128"}, report=report)
runpy.run_path(sys.argv[0], run_name="__main__")
