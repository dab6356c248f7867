"""Runs the fine-tuning example on a tiny model that the test makes, so that nothing is downloaded."""

import contextlib
import io
import re
import sys
from unittest import mock

import torch
import torch.distributed as dist

from support import ROOT, need_module

need_module("transformers")


def save_model(folder):
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2, n_positions=64)
    config.bos_token_id = config.eos_token_id = 0
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def run_example(folder):
    import ddp_finetune

    if dist.get_rank() == 0:
        save_model(folder)
    dist.barrier()
    arguments = ["ddp_finetune.py", str(ROOT / "LICENSE"), "--model", folder, "--lr", "0.01", "--feedback"]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        ddp_finetune.main()
    return printed.getvalue()


def test_the_example_learns_with_compressed_gradients(ranks, tmp_path):
    printed = ranks(2).run(run_example, str(tmp_path))[0]
    before, after = map(float, re.search(r"loss (\S+) before, (\S+) after", printed).groups())
    assert after < before - 1
    assert re.search(r"ddp .* 7\.1\d .* mx4:16", printed)
