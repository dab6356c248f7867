"""Starts mxcomm at the end of `import torch`, through an entry point, if $MXCOMM_ENABLE asks for that.

Every program that imports PyTorch runs this file, so it stands outside the package and imports nothing.
"""

import os


def start() -> None:
    if os.environ.get("MXCOMM_ENABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        # The package reads the variable itself, since it may be the one that is importing PyTorch.
        __import__("mxcomm")
