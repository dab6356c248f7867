"""Error feedback as an ordinary stateful object."""

import warnings

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import mxcomm
from support import assert_same, gaussian, need_module
from test_ddp import local_gradients, loss, network


def build(steps=0):
    model, feedback = DistributedDataParallel(network()), mxcomm.ErrorFeedback()
    mxcomm.ddp.register(model, feedback=feedback)
    for step in range(steps):
        local_gradients(model, lambda m: loss(m, step))  # noqa: B023
    return model, feedback


class App:
    """The wrapper that PyTorch's tutorial puts around a job's state."""

    def __init__(self, feedback):
        self.feedback = feedback

    def state_dict(self):
        return {"step": 3, "parts": [self.feedback.state_dict()]}

    def load_state_dict(self, state):
        self.feedback.load_state_dict(state["parts"][0])


def check_distributed_checkpoint(folder, wrap, asynchronous):
    (model, feedback), (resumed, loaded) = build(3), build(0 if asynchronous else 1)
    mxcomm.all_reduce(gaussian(40, seed=dist.get_rank()), feedback=feedback, key="loose")
    saving = (dcp.async_save if asynchronous else dcp.save)({"it": wrap(feedback)}, checkpoint_id=folder)
    if asynchronous:
        saving.result()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mxcomm")
        dcp.load({"it": wrap(loaded)}, checkpoint_id=folder)
    assert_same(loaded.state_dict(), feedback.state_dict())
    assert_same(*(local_gradients(each, lambda m: loss(m, 3)) for each in (resumed, model)))


def itself(feedback):
    return feedback


@pytest.mark.parametrize(("wrap", "asynchronous"), [(itself, False), (App, False), (itself, True)])
def test_distributed_checkpoint_brings_each_ranks_state_back(ranks, tmp_path, wrap, asynchronous):
    ranks(2).run(check_distributed_checkpoint, tmp_path, wrap, asynchronous)


def save(folder, as_released):
    state = build(2)[1].state_dict()
    # The first release left the state to be flattened, as any other dictionary is.
    dcp.save({"it": state | {"other": 0} if as_released else state}, checkpoint_id=folder)


def check_resumes_empty(folder):
    model, feedback = build(1)
    with pytest.warns(match="error feedback starts anew"):
        dcp.load({"it": feedback}, checkpoint_id=folder)
    assert not feedback.state_dict()["residuals"]
    assert_same(*(local_gradients(each, lambda m: loss(m, 3)) for each in (model, build()[0])))


@pytest.mark.parametrize(("before", "after", "as_released"), [(2, 3, False), (3, 2, False), (2, 2, True)])
def test_another_world_size_resumes_with_a_warning(ranks, tmp_path, before, after, as_released):
    ranks(before).run(save, tmp_path, as_released)
    ranks(after).run(check_resumes_empty, tmp_path)


def check_first_rank_alone_resumes(load, saved, loaded):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        load()
    assert any("starts anew" in str(warning.message) for warning in said) == (dist.get_rank() > 0)
    assert_same(loaded.state_dict()["residuals"], {} if dist.get_rank() else saved.state_dict()["residuals"])


def check_accelerate(folder):
    from accelerate import Accelerator

    (_, feedback), (_, loaded) = build(2), build()
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    first.register_for_checkpointing(feedback)
    second.register_for_checkpointing(loaded)
    first.save_state(folder)
    dist.barrier()
    check_first_rank_alone_resumes(lambda: second.load_state(folder), feedback, loaded)


def test_accelerate(ranks, tmp_path):
    need_module("accelerate")
    ranks(2).run(check_accelerate, str(tmp_path))


def check_lightning(path):
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    (_, feedback), (_, loaded) = build(2), build()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_PORT", "0")
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        fabric = lightning.Fabric(
            accelerator="cpu", strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()]
        )
        fabric.launch()
        fabric.save(path, {"feedback": feedback})
        check_first_rank_alone_resumes(lambda: fabric.load(path, {"feedback": loaded}), feedback, loaded)


def test_lightning(ranks, tmp_path):
    need_module("lightning")
    ranks(2).run(check_lightning, tmp_path / "saved.ckpt")
