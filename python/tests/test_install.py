"""Installs the package as users do, into an environment that borrows only the dependencies."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, lacking, need_module

need_module("hatchling")
need_module("pip")
if not (shutil.which("go") and shutil.which("git") and (ROOT / ".git").exists()):
    lacking("Go, git and a clone")

PIP_OPTIONS = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.check_output(command, cwd=cwd, env=env, text=True, timeout=1200)


@pytest.fixture
def python(tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return home / "bin/python"


def check_installation(python, folder):
    # No Go is on this PATH.
    bare = {"cwd": folder, "PATH": str(python.parent), "GLOO_SOCKET_IFNAME": "lo"}
    assert "savings" in run("mxcomm", "--help", **bare)
    package = next(python.parents[1].glob("lib/*/site-packages/mxcomm"))
    assert {"libmxcomm.so", "mxcomm.h", "py.typed"} <= {path.name for path in package.iterdir()}
    example = shutil.copy(ROOT / "examples/moe.py", folder)
    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    report = run(*torchrun, "--nproc-per-node", "2", example, "--steps", "3", **bare)
    forward = next(line for line in report.splitlines() if line.startswith("all_to_all.forward"))
    assert forward.split()[4] == "6.40"


def test_a_wheel_installs_and_runs_without_go(python, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("mxcomm-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert len(archive.namelist()) == len(set(archive.namelist()))
    run(python, "-m", "pip", "install", "--ignore-installed", *PIP_OPTIONS, wheel, cwd=tmp_path, PATH="")
    check_installation(python, tmp_path)


def test_a_git_url_installs_and_runs(python, tmp_path):
    run(
        python,
        "-m",
        "pip",
        "install",
        "--ignore-installed",
        *PIP_OPTIONS,
        f"git+{ROOT.as_uri()}",
        cwd=tmp_path,
    )
    check_installation(python, tmp_path)
