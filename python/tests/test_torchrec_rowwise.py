import pytest
import torch
import torch.distributed as dist

from support import assert_same, gaussian, need_module, needs_gpu, round_trip, route
from test_reduce import everyones, rounded_sum

need_module("torchrec")


def check_blocks(blocks, sizes, dtype=torch.float32, codecs=("mx4:8", "mx4:16"), device="cpu"):
    """blocks[rank] lists the shapes of the matrices that the rank receives."""
    from mxcomm.torchrec import _fused, _scheme

    rank, world = dist.get_rank(), dist.get_world_size()
    terms = [[everyones(*shape, seed=i, dtype=dtype) for i, shape in enumerate(own)] for own in blocks]
    grads = [[gaussian(*shape, seed=50 + r, dtype=dtype) for shape in own] for r, own in enumerate(blocks)]

    def join(matrices):
        return torch.cat([m.flatten() if "embedding_dims" in sizes else m for m in matrices])

    x = join(block[rank] for own in terms for block in own).to(device).requires_grad_()
    fused = _fused.Fused(_scheme.parse(*codecs))
    y = _fused._exchange(_fused._row_wise, None, x, None, fused, **sizes).wait()
    assert_same(y.detach().cpu(), join(rounded_sum(block, codecs[0]) for block in terms[rank]).to(dtype))
    y.backward(join(grads[rank]).to(device))
    expected = join(round_trip(grad.float(), codecs[1]) for own in grads for grad in own) * (1 / world)
    assert_same(x.grad.cpu(), expected.to(dtype))


def check_shapes(collectives, device="cpu"):
    world = dist.get_world_size()
    with route(collectives, chunk=4096):
        for dtype, codecs in [(torch.float32, ("mx4:8", "mx4:16")), (torch.bfloat16, ("int8:row", "mx4:8"))]:
            how = {"dtype": dtype, "codecs": codecs, "device": device}
            check_blocks([[(3, 12)]] * world, {}, **how)
            check_blocks([[(3, 0)]] * world, {}, **how)
            for batch in ([3, 4, 2], [0, 4, 0], [0, 0, 0], [900, 1, 400]):
                batch = batch[:world]
                check_blocks([[(rows, 20)] for rows in batch], {"input_splits": batch}, **how)
            batches, dims = [[3, 0, 700], [5, 2, 1], [0, 0, 0]][:world], [12, 20, 8]
            sizes = {"batch_size_per_rank_per_feature": batches, "embedding_dims": dims}
            check_blocks([list(zip(batch, dims, strict=True)) for batch in batches], sizes, **how)


@pytest.mark.parametrize("collectives", [False, True])
def test_any_shape_forward_and_backward(ranks, collectives):
    ranks(3).run(check_shapes, collectives)


@needs_gpu
def test_two_nccl_ranks(ranks):
    ranks(2, "nccl").run(check_shapes, True, "cuda")


def check_model(sharding, batches):
    import mxcomm.torchrec
    from test_torchrec import ROWS, local_shards, shard, step

    def run(sharding, codec=None):
        """Returns the embeddings, and the whole tables' gradients."""
        model = shard([12, 20], sharding)
        if codec:
            mxcomm.torchrec.compress(model, codec)
        outputs, _ = step(model, batches, lengths=[3, 1, 4])
        gradients = torch.zeros(2, ROWS, 20)
        for i, part, window in local_shards(model):
            gradients[i][window] = gaussian(ROWS, part.shape[1], seed=i)[window] - part
        dist.all_reduce(gradients)
        return torch.cat(outputs, 1), gradients

    exact = run("table_wise")
    torch.testing.assert_close(run(sharding, "none"), exact)
    mxcomm.stats(reset=True)
    for actual, expected in zip(run(sharding, "mx4:8"), exact, strict=True):
        assert 0.05 < (actual - expected).norm() / expected.norm() < 0.17
    assert {name: s.codec for name, s in mxcomm.stats().items()} == {
        "torchrec.row_wise.forward": "mx4:8",
        "torchrec.row_wise.backward": "mx4:16",
    }


@pytest.mark.parametrize("sharding", ["row_wise", "table_row_wise"])
@pytest.mark.parametrize("batches", [[[4, 4], [4, 4]], [[3, 3], [5, 5]], [[3, 5], [4, 2]]], ids=str)
def test_a_sharded_model_gets_the_embeddings_and_gradients_of_whole_tables(ranks, sharding, batches):
    ranks(2).run(check_model, sharding, batches)


def check_narrow_neighbours(sharding, used_before):
    import mxcomm.torchrec
    from test_torchrec import local_shards, shard, step

    model, stock, batches = shard([4, 4, 12], sharding), shard([4, 4, 12], "table_wise"), [[4] * 3] * 2
    for each in model, stock:
        if used_before:
            step(each, batches)
        for i, part, window in local_shards(each):
            part.copy_(gaussian(50, [4, 4, 12][i], seed=i)[window] * (1000 if i == 0 else 1))
    mxcomm.torchrec.compress(model)
    assert_same(step(model, batches)[0], [round_trip(out, "mx4:8") for out in step(stock, batches)[0]])


@pytest.mark.parametrize("used_before", [False, True])
def test_no_group_spans_two_features(ranks, used_before):
    ranks(2).run(check_narrow_neighbours, "row_wise", used_before)
