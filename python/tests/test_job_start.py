"""Ranks that some launcher starts, with $MXCOMM_ENABLE or from under `-m mxcomm`."""

import importlib.util
import os
import socket
import subprocess
import sys

import pytest
import tomllib

import jobs
from jobs import SCRIPTS
from support import ROOT, need_module

SCRIPT = SCRIPTS / "launched.py"
# Ray listens on every interface, and looks for a cloud around it.
OFF_THE_NETWORK = "unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
OPTIONS = "--compress gradients=rot4 --report r.json"


@pytest.fixture
def run(tmp_path):
    """Runs a command as if the package were installed, with the entry points that it declares."""
    (info := tmp_path / "site/mxcomm-0.dist-info").mkdir(parents=True)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info / "METADATA").write_text("Name: mxcomm\nVersion: 0\n")
    lines = [
        f"[{group}]\n{name} = {place}\n" for group in declared for name, place in declared[group].items()
    ]
    (info / "entry_points.txt").write_text("".join(lines))
    paths = [tmp_path / "site", ROOT / "python", SCRIPTS, *filter(None, [os.environ.get("PYTHONPATH")])]

    def run(*command, fails=False, prefix=(), **variables):
        env = os.environ | {"PYTHONPATH": ":".join(map(str, paths)), "GLOO_SOCKET_IFNAME": "lo"} | variables
        command = [*prefix, sys.executable, *map(str, command)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert bool(done.returncode) == fails, done.stderr
        return done.stdout + done.stderr

    return run


def assert_compressed(folder):
    ended = jobs.Ended([], [], None).with_report(folder / "r.json")
    assert "mxcomm" not in SCRIPT.read_text()
    assert ended.compressed() == {("gradients", "all_reduce", "rot4")}
    assert ended.report["ranks"] == 2 and not ended.report["notes"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("launcher", ["spawn", "lightning"])
def test_the_module_passes_itself_on_to_the_ranks_that_a_script_starts(launcher, run, tmp_path):
    need_module("lightning")
    assert run("-m", "mxcomm", *OPTIONS.split(), SCRIPT, launcher).count("mxcomm: ") == 1
    assert_compressed(tmp_path)


def test_a_console_scripts_forked_ranks_report_and_its_server_does_not_replace_that(run, tmp_path):
    (command := tmp_path / "train").write_text("import sys\nfrom launched import main\nsys.exit(main())\n")
    run(command, "fork_and_a_server", MXCOMM_ENABLE=" True", MXCOMM_OPTIONS=OPTIONS)
    assert_compressed(tmp_path)


@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed", "ray"])
def test_the_variable_reaches_the_ranks_of_a_launcher(launcher, run, tmp_path):
    if launcher == "ray" and importlib.util.find_spec("ray") is None:
        pytest.skip("needs the package ray[train], which is too large for the tests' environment")
    need_module(launcher)
    port = free_port()
    command = {
        "accelerate": [
            *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"),
            *(f"--main_process_port={port}", SCRIPT, "environment"),
        ],
        "deepspeed": [
            *("-m", "deepspeed.launcher.runner", "--num_accelerators=2", "--no_local_rank"),
            *("--master_addr=127.0.0.1", f"--master_port={port}", SCRIPT, "environment"),
        ],
        "ray": [SCRIPT, "ray"],
    }[launcher]
    env = {"MXCOMM_ENABLE": "1", "MXCOMM_OPTIONS": f"--compress gradients=rot4 --report {tmp_path}/r.json"}
    env |= {"DS_ACCELERATOR": "cpu", "RAY_USAGE_STATS_ENABLED": "0"}
    run(*command, prefix=OFF_THE_NETWORK if launcher == "ray" else (), **env)
    assert_compressed(tmp_path)


def test_without_the_variable_nothing_is_imported_and_a_bad_value_is_named(run):
    probe = "import sys, torch; print([name for name in sys.modules if 'mxcomm' in name])"
    assert run("-c", probe, MXCOMM_ENABLE="0", MXCOMM_OPTIONS="--nonsense") == "['_mxcomm_start']\n"
    assert "MXCOMM_ENABLE must be 1 or 0, not 'maybe'" in run("-c", probe, MXCOMM_ENABLE="maybe", fails=True)


def test_a_scripts_own_install_overrides_what_it_inherits():
    ended = jobs.run_text(
        """
        import mxcomm
        dist.init_process_group("gloo")
        mxcomm.install({"gradients": "rot8"}, exact=["0"])
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)))
        model(torch.randn(4, 256)).sum().backward()
        try:
            mxcomm.install({"gradients": "rot4"})
        except RuntimeError as error:
            print(error)
        """,
        options=["--compress", "gradients=none"],
    )
    assert ended.compressed() == {("gradients", "all_reduce", "rot8")}
    assert 1.5 < jobs.saving(ended.row(target="gradients")) < 1.7
    assert "already installed, with other options" in ended.outputs[0]
