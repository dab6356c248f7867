"""The trial: its turns, its verdict, and how the job goes on."""

import json
import random
import re
import shlex

import pytest

import jobs
from jobs import PARALLEL, SCRIPTS
from mxcomm._job import options, verdict
from support import need_module, needs_gpu

TURN, UNPAID = "a stock turn of the trial", "it did not pay in the trial"
BOTH, GRADIENTS, WEIGHTS = (
    frozenset(each) for each in (["gradients", "weights"], ["gradients"], ["weights"])
)


def paced(kind, costs, *features, steps=40, chosen=("--trial-steps", 24), device="cpu", **more):
    """Returns how the job ended, and the targets that rank 0 compressed in each step."""
    program = SCRIPTS / "paced.py", kind, device, steps, json.dumps(costs), *features
    ended = jobs.run(*program, options=chosen, **more)
    found = [json.loads(re.search("found: (.*)", output)[1]) for output in ended.outputs]
    assert len({digest for _, digest in found}) == 1
    if "joins" not in features:
        assert all(each == found[0] for each in found)
    return ended, found[0][0]


def test_a_trial_takes_turns_and_goes_on_with_what_paid():
    ended, compressed = paced("ddp", {"gradients": -0.5})
    on, off = [["gradients"]], [[]]
    assert compressed == off * 3 + on * 4 + off * 8 + on * 8 + off * 4 + on * 13
    step = ended.report["step"]
    assert (step["stock_seconds"], step["compressed_seconds"]) == pytest.approx((1, 0.5))
    assert (step["measured"], step["kept"], ended.report["mode"]) == (True, ["gradients"], "trial")
    before, _, after = ended.outputs[0].partition("found:")
    assert "verdict: A step takes 1.00 s stock and 500 ms compressed, 2.00 times faster" in before
    assert "relative error of 0.1" in before and "no trial: --compress gradients=mx4:16," in before
    assert "verdict" not in after + ended.outputs[1]
    assert ended.row(reason=TURN)["calls"] == 15 and ended.report["covered"] > 0.9


def test_a_target_that_does_not_pay_is_dropped_whatever_else_the_steps_do():
    features = "accumulates", "optimizers", "sub-groups", "pauses", "late"
    costs = {"gradients": 0.25, "weights": -0.5}
    ended, compressed = paced("fsdp2", costs, *features, steps=56, chosen=["--trial"], ranks=3)
    step = ended.report["step"]
    tried = {frozenset(each["targets"]): each["seconds"] for each in step["tried"]}
    assert tried == pytest.approx({verdict.STOCK: 1, BOTH: 0.75, GRADIENTS: 1.25, WEIGHTS: 0.5})
    assert (step["kept"], step["steps"], compressed[52:]) == (["weights"], 56, [["weights"]] * 4)
    assert ended.row(reason=UNPAID)["target"] == "gradients"
    assert "Gradients are exact since the trial" in ended.outputs[0]

    _, again = paced("fsdp2", costs, steps=2, chosen=shlex.split(step["options"]))
    assert again == [["weights"]] * 2


@pytest.mark.parametrize(
    ("costs", "words"),
    [({"gradients": 0.2}, "goes on stock"), ({"gradients": -0.1, "noise": 0.2}, "within the noise")],
)
def test_a_job_that_gains_nothing_for_sure_goes_on_exact(costs, words):
    ended, compressed = paced("ddp", costs)
    assert (ended.report["step"]["kept"], ended.report["step"]["measured"]) == ([], True)
    assert not any(compressed[27:]) and words in ended.outputs[0].partition("found:")[0]


def test_a_rank_that_has_joined_follows_the_turns():
    ended, _ = paced("ddp", {"gradients": -0.5}, "joins", steps=60)
    assert ended.report["step"]["outcome"] != "unfinished"


def test_a_job_that_ends_in_the_trial_says_so():
    ended, _ = paced("ddp", {"gradients": -0.5}, steps=14)
    assert ended.report["step"]["kept"] == [] and "The trial has not ended" in ended.outputs[0]


def test_a_trial_waits_for_the_first_traffic_and_times_from_one_to_the_next():
    script = """
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        def outer_step():
            dist.all_reduce(torch.randn(1 << 16))
        for _ in range(11):
            for _ in range(8):
                optimizer.step()
            outer_step()
    """
    ended = jobs.run_text(script, options=["--trial-steps", 6, "--compress", "@outer_step=rot4"])
    first, second = re.findall("verdict: .*", ended.outputs[0])
    assert "nothing to compress so far" in first and "compressed" in second
    assert ended.row(codec="rot4")["calls"] >= 3 and ended.report["step"]["measured"]


@pytest.mark.parametrize(("kind", "target"), [("tensor", "tp"), ("pipeline", "pp")])
def test_activations_take_turns_too(kind, target):
    chosen = "--trial-steps", 6, "--compress", f"{target}=int8:128", "--min-bytes", 1024
    ended = jobs.run(PARALLEL, kind, "--depth", 1, "--width", 64, "--steps", 11, options=chosen)
    assert ended.rows(target=target, codec="int8:128") and ended.rows(target=target, reason=TURN)
    assert [each["steps"] for each in ended.report["step"]["tried"]] == [2, 2]


def test_torchrecs_embeddings_take_turns_too():
    need_module("torchrec")
    ended = jobs.run(SCRIPTS / "clicks.py", "plain", "cpu", options=["--trial-steps", 6])
    assert ended.rows(target="embeddings", reason="") and ended.rows(target="embeddings", reason=TURN)


@needs_gpu
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_on_nccl_no_step_after_the_trial_waits_for_the_gpu(kind):
    chosen = "--trial-steps", 24, "--compress", "weights=none", "--report-every", 0.1
    how = {"steps": 300, "device": "cuda:0", "env": jobs.on_one_gpu}
    ended, _ = paced(kind, {}, "never waits", chosen=chosen, **how)
    assert ended.report["step"]["measured"] and 0.05 < ended.report["quality"]["gradient_error"] < 0.2
    for chosen in ["--observe"], ["--compress", "weights=none"]:
        ended, _ = paced(kind, {}, "never waits", chosen=chosen, **(how | {"steps": 40}))
        assert ended.report["step"]["compressed_seconds"] > 0


def judged(means, noise, count, seed, turns=1, drift=0.0):
    """Each step has its noise, and each turn its drift."""
    draws = random.Random(seed)

    def turn(mean):
        mean *= draws.lognormvariate(0, drift)
        return [mean * draws.lognormvariate(0, noise) for _ in range(count)]

    times = {each: [turn(mean) for _ in range(turns)] for each, mean in means.items()}
    return verdict.judge(times, lambda target: target == "gradients")


@pytest.mark.parametrize(("count", "turns", "drift"), [(2, 1, 0), (3, 3, 0), (5, 4, 0), (5, 4, 0.15)])
def test_noise_is_seldom_taken_for_a_gain_and_a_clear_gain_is_found(count, turns, drift):
    def share_kept(gain):
        means = {GRADIENTS: 1 / gain, verdict.STOCK: 1}
        return sum(bool(judged(means, 0.05, count, seed, turns, drift)["kept"]) for seed in range(500)) / 500

    assert share_kept(1) < 0.03 and share_kept(2) > 0.9


def test_of_choices_that_are_as_fast_the_lossless_one_is_kept():
    means = {BOTH: 0.5, verdict.STOCK: 1, GRADIENTS: 0.5, WEIGHTS: 0.51}
    assert judged(means, 0.01, 10, 0)["kept"] == ["weights"]
    assert judged(means, 0.01, 1, 0)["outcome"] == "too few steps"


def test_the_options_that_repeat_a_choice_change_nothing_else():
    given = options.resolve(
        {"tp": "rot8", "pp": "rot8", "dp": "none"}, False, None, ["lm head"], 0, trial=True
    )
    words = "--compress tp=rot8,weights=none,embeddings=none,dp=none --exact 'lm head' --min-bytes=0"
    assert given.keeping(["gradients", "tp"], unnamed=["gradients"]) == words
