"""The names that scripts and adapters give to the calls of a block of code."""

import contextlib
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    name = ""


_thread = _Thread()


@contextlib.contextmanager
def traffic(name: str) -> Iterator[None]:
    """Makes the calls of torch.distributed in a `with` block, or in a decorated function, a target.

    In a job that runs under mxcomm, `--compress NAME=CODEC` then gives them a codec. The name of a
    built-in target, such as "gradients", takes that target's. Every rank of a collective, and both ends of a
    send, must make it under the same name. It holds for this thread, and not for a framework's own calls.
    """
    if not isinstance(name, str) or not name.strip() or name.lstrip().startswith("@"):
        raise ValueError(f"mxcomm: traffic takes a name such as 'outer', not {name!r}")
    outer, _thread.name = _thread.name, name.strip()
    try:
        yield
    finally:
        _thread.name = outer


def current() -> str:
    return _thread.name
