"""Runs an unchanged training script, and compresses its collectives.

torchrun --nproc-per-node 8 -m mxcomm [options] train.py ARGS
"""

import argparse
import importlib.util
import os
import re
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from ._job import install, options

_USAGE = """%(prog)s [--trial] [--trial-steps N] [--observe]
                        [--compress TARGET=CODEC] [--exact PATTERN] [--min-bytes SIZE]
                        [--cache SIZE] [--cache-device DEVICE] [--report FILE] [--report-every SECONDS]
                        (script | -m module) [argument ...]"""


def _parse(words: list[str]) -> tuple[dict[str, Any], bool, list[str]]:
    """Returns the options, whether the program is a module, and the program with its arguments."""
    # torch.distributed.launch puts this first, for the script.
    launcher = words[:1] if words and re.match(r"--local[-_]rank=", words[0]) else []
    epilog = f"${options.VARIABLE} takes the same options."
    parser = options.Parser(usage=_USAGE, description=__doc__.splitlines()[0], epilog=epilog)
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, and its own arguments")
    parsed = parser.parse_args(words[len(launcher) :])
    program = parsed.program[1:] if parsed.program[:1] == ["--"] else parsed.program
    if not program:
        parser.error("name a script, or a module after -m")
    if not parsed.module and not os.path.isfile(program[0]):
        raise ValueError(f"mxcomm: there is no script {program[0]!r}")
    if parsed.module and importlib.util.find_spec(program[0].partition(".")[0] or "-") is None:
        raise ValueError(f"mxcomm: there is no module {program[0]!r}")
    return options.arguments(parsed), parsed.module, [program[0], *launcher, *program[1:]]


def main() -> None:
    try:
        chosen, is_module, sys.argv = _parse(sys.argv[1:])
        # The ranks that the script starts inherit the options, as this process does.
        os.environ[options.VARIABLE] = options.resolve(**chosen).words()
        os.environ[install.SWITCH] = "1"
        install.inherit()
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(sys.argv[0]))


def _run_script(path: Path) -> None:
    """Runs it as Python does. runpy would leave `__file__` relative, and drop the module at the end."""
    if sys.path[0] == os.getcwd():
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path.absolute())
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    main()
