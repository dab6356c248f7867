"""Starting an unchanged job: its options, its script's view, and its report."""

import json
import os
import random
import subprocess
import sys

import pytest

import jobs
from jobs import PARALLEL
from mxcomm import __main__ as launcher
from mxcomm._job import options
from support import ROOT

TINY = [PARALLEL, "ddp", "--depth", 1, "--width", 64, "--steps", 2]
PROBE = """
import json, os, sys, torch, torch.distributed as dist, neighbour
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
model(torch.randn(4, 256)).sum().backward()
if dist.get_rank() == 0:
    print(json.dumps([__name__, __file__, sys.argv[1:], dist.get_backend()]))
os.chdir("/")
dist.destroy_process_group()
"""


def python(folder, *words, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "GLOO_SOCKET_IFNAME": "lo"} | env
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )


def resolved(*words):
    return options.resolve(**launcher._parse([*words, __file__])[0])


def test_a_script_under_torchrun_sees_what_it_would_alone(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/neighbour.py").touch()
    (tmp_path / "job/train.py").write_text(PROBE, encoding="utf-8-sig")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    own = ["--observe", "--help", "", "a b", "--compress=x"]
    variable = "--compress gradients=rot4 --report 'my reports/r.JSON'"
    done = python(tmp_path, *torchrun, "-m", "mxcomm", "job/train.py", *own, MXCOMM_OPTIONS=variable)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["__main__", str(tmp_path / "job/train.py"), own, "gloo"]
    assert done.stderr.count("mxcomm: 2 ranks sent") == 1
    report = json.loads((tmp_path / "my reports/r.JSON").read_text())
    counts = ["stock_inside", "stock_between", "sent_inside", "sent_between"]
    lists = ["traffic", "base_bytes", "advice", "unmatched_targets", "unmatched_patterns", "notes"]
    fields = ["target", "group", "call", "codec", "reason", "function", "device", "calls", *counts]
    fields += ["option", "uncached", "seconds", "errors"]
    answers = ["finished", "covered", "step", "quality", "predicted"]
    assert report.keys() == {"version", "mode", "ranks", "total", *lists, *answers}
    assert report["traffic"][0].keys() == {*fields, "gloo_doubles", "fast_network"}
    assert (report["version"], list(report["total"])) == (1, counts)
    assert [report["traffic"][0][field] for field in ("target", "codec", "calls")] == ["gradients", "rot4", 1]


def test_a_module_keeps_its_arguments_and_exit_status(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint(__name__, sys.argv[1:])\nsys.exit(7)")
    done = python(tmp_path, "-m", "mxcomm", "--local-rank=0", "--observe", "-m", "train", "-m", "--")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--local-rank=0', '-m', '--']\n")
    assert not done.stderr  # It formed no group.


def test_install_does_the_same_from_code_even_after_the_group_is_made(tmp_path):
    (script := tmp_path / "train.py").write_text(
        PARALLEL.read_text().replace(
            "    train(args, device)",
            "    import mxcomm\n"
            f"    mxcomm.install({{'weights': 'rot8'}}, report={str(tmp_path / 'r.json')!r}, min_bytes=0)\n"
            "    train(args, device)",
        )
    )
    ended = jobs.run(script, "fsdp2", *TINY[2:], options=None)
    ended = ended.with_report(tmp_path / "r.json")
    assert ended.compressed() == {
        ("gradients", "reduce_scatter", "mx4:16"),
        ("weights", "all_gather", "rot8"),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--compress", "tp=mx5"], "mx5.*valid codecs.*int8"),
        (["--compress", "int8:128"], "TARGET=CODEC"),
        (["--compress", "=int8"], "gradients, weights, embeddings, all_to_all"),
        (["--compress", "tp="], "codec"),
        (["--obsrve"], r"(?s)--obsrve.*--observe"),
        (["--min-bytes", "-1"], "such as 65536"),
        (["--cache", "lots"], "--cache takes a size"),
        (["--compress", "@a b=rot4"], "a function's name"),
        (["--compress", "tp=delta"], "only an all-gather or a broadcast"),
        (["--trial-steps", "5"], "from 6 to 100,000"),
        (["--trial-steps", "many"], "--trial-steps: invalid int"),
        (["--report-every", "nan"], "0.1 seconds or more"),
        (["--exact", " "], "patterns of names"),
        (["--report", "r.txt"], ".json or .html"),
        (["--report", f"{__file__}/r.json"], "cannot write the report"),
        (["nothing.py"], "no script 'nothing.py'"),
        (["-m", "nothing.train"], "no module 'nothing.train'"),
    ],
)
def test_a_bad_option_fails_before_the_script_starts(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mxcomm", *words, __file__])
    monkeypatch.setattr(launcher.install, "inherit", lambda: pytest.fail("accepted"))
    with pytest.raises(SystemExit, match="2"):
        launcher.main()
    with pytest.raises(ValueError, match=message):
        raise ValueError(capsys.readouterr().err)


def test_options_as_people_type_them(monkeypatch):
    clean = resolved("--compress", "tp=int8:128", "--compress", "all_to_all=mx4:8", "--min-bytes", "1024")
    assert resolved("--compress= tp = INT8:128 , All-To-All=mx4:8,", "--min-bytes", " 1 kib") == clean
    monkeypatch.setenv(
        options.VARIABLE, " --compress tp=rot2\t--compress=all_to_all=mx4:8 --min-bytes 1KiB\r\n"
    )
    assert resolved("--compress", "tp=int8:128") == clean
    with pytest.warns(match="Did you mean weights"):
        resolved("--compress", "weight=none")
    monkeypatch.setenv(options.VARIABLE, "--compress 'tp")
    with pytest.raises(ValueError, match="in MXCOMM_OPTIONS"):
        resolved()


@pytest.mark.filterwarnings("ignore:mxcomm takes")
def test_fuzzed_options_are_taken_or_refused_in_words(monkeypatch):
    pieces = [
        "--compress ",
        "--exact ",
        "--min-bytes ",
        "--observe ",
        "tp",
        "weights",
        "=",
        "int8:128",
        "auto",
    ]
    pieces += [
        "--cache ",
        "--trial ",
        "--trial-steps ",
        "--report-every ",
        "@",
        "delta",
        ",",
        " ",
        "'",
        "\\",
        "1",
        "e9",
        ".",
        "KiB",
        "-",
        "[",
        "*",
        "é",
        "\udc80",
        "٣",
        "9" * 5000,
    ]
    draws, taken = random.Random(0), 0
    for _ in range(3000):
        monkeypatch.setenv(options.VARIABLE, "".join(draws.choices(pieces, k=draws.randint(1, 6))))
        try:
            chosen = options.resolve(None, False, None, (), None)
        except ValueError as error:
            assert str(error).startswith("mxcomm: ")
            continue
        monkeypatch.setenv(options.VARIABLE, chosen.words())  # as a rank inherits them
        assert options.resolve(None, False, None, (), None) == chosen
        taken += 1
    assert 50 < taken < 2900


def test_ranks_with_other_options_fail_at_once():
    ended = jobs.run(*TINY, options=lambda rank: ["--compress", f"pp={['none', 'rot4'][rank]}"], fails=True)
    assert any("all ranks need the same options" in text and "pp=rot4" in text for text in ended.outputs)
