"""Builds the shared library and the command into the wheel."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBuild(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("go") is None:
            raise RuntimeError(
                "building mxcomm needs Go and a C compiler on PATH; a built wheel needs neither"
            )
        root = Path(self.root)
        self._scratch = tempfile.TemporaryDirectory()
        command = Path(self._scratch.name, "mxcomm")
        if version == "editable":
            library = root / "python/mxcomm/libmxcomm.so"
        else:
            library = Path(self._scratch.name, "libmxcomm.so")
            build_data["force_include"][str(library)] = "mxcomm/libmxcomm.so"
            build_data["force_include"][str(root / "cmd/libmxcomm/mxcomm.h")] = "mxcomm/mxcomm.h"
        self._go_build("-buildmode=c-shared", "-o", str(library), "./cmd/libmxcomm")
        self._go_build("-o", str(command), "./cmd/mxcomm")
        build_data["shared_scripts"][str(command)] = "mxcomm"
        build_data["pure_python"] = False
        # The library does not link to Python, so one wheel serves every version of it.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _go_build(self, *arguments: str) -> None:
        subprocess.run(
            ["go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", *arguments],
            cwd=self.root,
            env={**os.environ, "CGO_ENABLED": "1"},
            check=True,
        )
