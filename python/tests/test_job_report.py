"""What a job's report opens with, when it is written, and its page."""

import html.parser
import json
import re
import signal

import pytest

import jobs
import mxcomm
from jobs import PARALLEL
from mxcomm._job import observer, prediction
from mxcomm._job import report as reports
from mxcomm._policy import network
from support import needs_gpu

TINY = ["--depth", 1, "--width", 64, "--steps", 2]
SMALL = ["--depth", 1, "--width", 256, "--tokens", 32, "--steps", 8]
TRAINS = """
    import json, signal, mxcomm
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        model(torch.randn(4, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_observing_predicts_what_compressing_then_reports(kind):
    how = {"ranks": 4, "env": jobs.two_hosts}
    observed, ours = (jobs.run(PARALLEL, kind, *SMALL, options=way, **how) for way in (["--observe"], []))
    predicted, sent = observed.report["predicted"], ours.report["total"]
    # The first step of delta has no bases, which a prediction leaves out.
    assert predicted == pytest.approx({place: sent[place] for place in predicted}, rel=0.15)
    errors = (each.report["quality"]["gradient_error"] for each in (observed, ours))
    assert next(errors) == pytest.approx(next(errors), rel=0.2)
    assert (
        observed.report["covered"] == pytest.approx(ours.report["covered"]) and ours.report["covered"] > 0.85
    )
    step = observed.report["step"]
    assert step["stock_seconds"] > 0 < step["compressed_seconds"] and not (step["measured"] or step["kept"])
    assert not observed.report["quality"]["measured"] and observed.outputs[0].count("Predicted") == 3

    step, lines = ours.report["step"], ours.outputs[0].splitlines()[1:4]
    assert step["stock_seconds"] is None and step["kept"] == ["gradients", "weights"][: 1 + (kind == "fsdp2")]
    assert [line.partition(":")[0] for line in lines] == ["mxcomm coverage", "mxcomm step", "mxcomm quality"]
    assert ("comes from gloo's reduce-scatter" in ours.outputs[0]) == (kind == "fsdp2")


def test_a_prediction_shortens_only_the_waits_and_adds_the_codecs_work():
    seen = {"busy": 0.5, "bytes": 100, "pass_seconds": 0.05, "calls": 0}
    row = {"seen": seen, "size": 2, "passes": 1, "group": "dp", "call": "reduce_scatter", "device": "cpu"}
    rates = prediction.link_rates([row, row | {"seen": seen | {"busy": 0.9}}])
    steps = [{"seconds": 1, "waited": waited} for waited in (0, 0.25, 0.9)]
    ratios = [prediction.step_ratio(step, [(row, 0.2)], rates) for step in steps]
    assert ratios == pytest.approx([1.1, 0.9, 0.7])
    assert observer._own_times([(2, 5), (0, 3), (1, 2), (7, 8)]) == [2, 3, 0, 1]


def test_a_job_with_nothing_covered_is_told_so():
    script = """
        dist.init_process_group("gloo")
        def average():
            dist.all_reduce(torch.randn(1 << 16))
        average()
    """
    ended = jobs.run_text(script)
    assert ended.report["covered"] == 0 and "no --compress option is needed" not in ended.outputs[0]
    assert "covers none of this job's traffic. To cover some, try --compress @average=" in ended.outputs[0]
    assert "No step was timed" in ended.outputs[0] and "Nothing is rounded" in ended.outputs[0]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_killed_leaves_a_whole_report(how, tmp_path):
    ending = """
    def is_written():
        return os.path.exists(sys.argv[1]) and json.load(open(sys.argv[1]))["step"]["steps"] > 5

    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and not (dist.get_rank() == 0 and is_written()):
        step()
    os.kill(os.getpid(), int(sys.argv[2]))
    """
    options = "--report", (path := tmp_path / "r.json"), "--report-every", 0.1
    # The other rank fails too, but writes no report.
    ended = jobs.run_text(TRAINS + ending, path, int(how), options=options, fails=True).with_report(path)
    assert ended.codes[0] == -how and not ended.report["finished"] and not ended.report["notes"]
    assert ended.compressed() and ended.report["step"]["compressed_seconds"] > 0
    assert 0.1 < ended.report["quality"]["gradient_error"] < 0.2


def test_one_rank_can_ask_for_the_figures_of_all():
    ending = """
    for _ in range(5):
        step()
    if dist.get_rank() == 1:
        print("found:", json.dumps(mxcomm.report()))
    dist.monitored_barrier()
    dist.destroy_process_group()
    print("found:", json.dumps(mxcomm.report()))
    """
    ended = jobs.run_text(TRAINS + ending)
    at_end, midway = (json.loads(re.search("found: (.*)", output)[1]) for output in ended.outputs)
    assert at_end == ended.report and not midway["finished"] and not midway["notes"]
    assert [midway[key] == at_end[key] for key in ("total", "covered", "step", "quality")] == [True] * 4
    with pytest.raises(RuntimeError, match="only under `-m mxcomm`"):
        mxcomm.report()


def topology(gpus, ports, rdma=True):
    nics = [{"name": str(i), "rdma": rdma, "bandwidth": gbits * 1e9 / 8} for i, gbits in enumerate(ports)]
    devices = [{"host": 0, "platform": "cuda", "index": -1, "name": "", "pci": str(i)} for i in range(gpus)]
    return json.dumps({"version": 1, "hosts": [{"name": "a", "nics": nics}], "devices": devices})


@pytest.mark.parametrize(
    ("found", "gbits"),
    [((8, [400] * 8 + [200] * 2), 400), ((8, [400]), 50), ((4, [800] * 4, False), 0), ((0, [400]), 0)],
)
def test_a_gpus_share_of_the_network(found, gbits):
    assert network.bandwidth_of_a_gpu(topology(*found)) == gbits * 1e9 / 8


@needs_gpu
def test_on_a_fast_network_only_named_targets_are_compressed(tmp_path):
    """A stand-in for the command describes the hardware."""
    (command := tmp_path / "mxcomm").write_text(f"#!/bin/sh\necho '{topology(8, [400] * 8)}'\n")
    command.chmod(0o755)

    def env(rank):
        more = {"PATH": f"{tmp_path}:/usr/bin:/bin", "NCCL_IB_DISABLE": 0, "MXCOMM_DOMAIN": f"host{rank}"}
        return jobs.on_one_gpu(rank) | more

    ended = jobs.run(
        PARALLEL, "fsdp2", *SMALL, "--device", "cuda", options=["--compress", "weights=delta"], env=env
    )
    assert ended.compressed() == {("weights", "all_gather", "delta")}
    assert ended.row(target="gradients")["fast_network"] and "gradients stay stock unless" in ended.outputs[0]
    assert ended.report["advice"] == ["--compress weights=delta"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    name = '<script src="x">&'
    (script := tmp_path / "train.py").write_text(PARALLEL.read_text().replace('"tp"', repr(name)))
    ended = jobs.run(
        script, "tensor", *TINY, options=["--compress", f"{name.replace('=', '')}=rot8", "--observe"]
    )
    reports.save(ended.report, tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert {"svg", "path", "table"} <= page.tags
    assert "script" not in page.tags and not {"src", "href"} & page.attributes
    assert f"--compress '{name}=int8:128'" in page.text
    assert f"matched no traffic: gradients, weights, embeddings, {name.replace('=', '')}." in page.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "train.py"]
