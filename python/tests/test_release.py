"""What release 8345ec5 computed and pickled. Never write these files again."""

import io
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mxcomm
import release_results
from support import assert_same

TESTDATA = Path(__file__).with_name("testdata")


def test_results_are_the_releases_bit_for_bit(ranks):
    assert ranks(3).run(release_results.digests) == json.loads(
        (TESTDATA / "results-8345ec5.json").read_text()
    )


def test_settings_say_what_they_compress():
    settings = mxcomm.Settings(warmup=2, min_bytes=100)
    assert [settings.compresses(*call) for call in [(2, 100), (1, 100), (2, 99)]] == [True, False, False]
    assert not mxcomm.Settings(enabled=False).compresses(2, 100)


def check_pickled_training():
    saved = torch.load(TESTDATA / f"pickled-8345ec5-rank{dist.get_rank()}.pt", weights_only=False)
    # It also loads after being pickled again in today's form.
    torch.save(saved, again := io.BytesIO())
    unbroken = release_results.trained(range(5))[2]
    for each in saved, torch.load(io.BytesIO(again.getvalue()), weights_only=False):
        assert_same(release_results.trained(range(3, 5), each["model"], each["state"])[2], unbroken)
        assert each["settings"] == mxcomm.Settings(warmup=0, sample_every=7)
        assert each["stats"]["ddp"].calls == 3
        assert isinstance(each["error"], mxcomm.MismatchError)
        assert each["function"] is mxcomm.all_reduce


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stored model has classes of PyTorch 2.13")
def test_a_pickled_model_and_hook_state_train_on(ranks):
    ranks(2).run(check_pickled_training)


def pickled_words():
    objects = release_results.trained(range(2))[1], mxcomm.configure(), mxcomm.stats(), mxcomm.MismatchError()
    return [word for _, word, _ in pickletools.genops(pickle.dumps(objects)) if isinstance(word, str)]


def test_todays_pickles_name_no_private_module(ranks):
    assert {word for word in ranks(2).run(pickled_words)[0] if word.startswith("mxcomm")} == {
        "mxcomm",
        "mxcomm.ddp",
    }
