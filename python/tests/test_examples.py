import pytest
import torch

import mxcomm
from mxcomm._ops.autograd import Flight
from support import need_module

CPU = torch.device("cpu")
MARGIN = 0.003


def dlrm_aucs(seeds):
    import dlrm

    data = dlrm.generated_clicks()
    aucs = dlrm.compare(data, "mx4:8", seeds, 1, CPU)
    assert mxcomm.stats()["torchrec.pooled.backward"].rel_error > 0.05

    arrive = Flight.arrive

    def zero_gradients(flight):
        return arrive(flight).mul_(flight.route.forward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Flight, "arrive", zero_gradients)
        return aucs, dlrm.train(data, "mx4:8", 0, 1, CPU)


def test_dlrm_matches_float32_and_needs_its_gradients(ranks):
    need_module("torchrec")
    need_module("sklearn")
    aucs, without_gradients = ranks(2).run(dlrm_aucs, 5)[0]
    exact, on, off = aucs.mean(0).tolist()
    print(f"mean AUC: float32 {exact:.4f}, on {on:.4f}, off {off:.4f}; zeroed gradients {without_gradients}")
    assert exact > 0.7
    assert on == pytest.approx(exact, abs=MARGIN)
    assert off == pytest.approx(exact, abs=MARGIN)
    assert max(without_gradients) < aucs[0, 0] - 10 * MARGIN


def moe_losses(codec):
    import moe

    losses = moe.train(codec, 40, CPU)
    return losses[0], sum(losses[-10:]) / 10


def test_experts_learn_through_the_codec(ranks):
    (first, last), (_, exact) = (ranks(2).run(moe_losses, codec)[0] for codec in ("mx4:8", "none"))
    assert last < first / 4
    assert exact < last < exact + 0.15
