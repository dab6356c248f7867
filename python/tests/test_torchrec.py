"""TorchRec is imported in the ranks alone, because that takes seconds."""

import pytest
import torch
import torch.distributed as dist

import mxcomm
from support import assert_same, gaussian, need_module, needs_gpu, round_trip

need_module("torchrec")

ROWS = 50


class Lookup(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features):
        found = self.tables(features).wait()
        if isinstance(found, dict):
            return [found[key].values() for key in sorted(found)]
        return [found[key] for key in sorted(found.keys())]


def shard(dims, sharding="table_wise", sequence=False, registry=None, device="cpu"):
    """Returns a model with Gaussian tables of these widths, which lie on the ranks in turn."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    config, collection, sharder = (
        (torchrec.EmbeddingConfig, torchrec.EmbeddingCollection, EmbeddingCollectionSharder)
        if sequence
        else (torchrec.EmbeddingBagConfig, torchrec.EmbeddingBagCollection, EmbeddingBagCollectionSharder)
    )
    configs = [config(ROWS, dim, f"t{i}", feature_names=[f"f{i}"]) for i, dim in enumerate(dims)]
    tables = collection(tables=configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1.0})
    sharder = sharder(qcomm_codecs_registry=registry)
    choices = {
        "table_wise": lambda i: sharding_plan.table_wise(rank=i % 2),
        "column_wise": lambda i: sharding_plan.column_wise(ranks=[0, 1]),
        "row_wise": lambda i: sharding_plan.row_wise(),
        "table_row_wise": lambda i: sharding_plan.table_row_wise(host_index=0),
    }
    placement = {f"t{i}": choices[sharding](i) for i in range(len(dims))}
    plan = sharding_plan.construct_module_sharding_plan(tables, placement, sharder, 2, 2, device)
    for table in plan.values() if device == "cuda" else ():
        for part in table.sharding_spec.shards:  # The ranks share one GPU.
            part.placement._device = torch.device("cuda", 0)
    model = torchrec.distributed.DistributedModelParallel(
        Lookup(tables), device=torch.device(device), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    for i, part, window in local_shards(model):
        part.copy_(gaussian(ROWS, dims[i], seed=i)[window])
    return model


def local_shards(model):
    for name, table in model.state_dict().items():
        for part in table.local_shards():
            corner, size = part.metadata.shard_offsets, part.metadata.shard_sizes
            window = tuple(slice(start, start + count) for start, count in zip(corner, size, strict=True))
            yield int(name.split(".")[-2][1:]), part.tensor, window


def step(model, batches, lengths=None):
    """Looks up batches[rank][feature] samples, and returns the results and the tables after one SGD step.

    Each index is used once, so that a row's change is one gradient.
    """
    from torchrec import KeyedJaggedTensor

    rank = dist.get_rank()
    sizes = batches[rank]
    bags = [torch.tensor((lengths or [1]) * 9)[rank : rank + size] for size in sizes]
    options = {}
    if any(len(set(own)) > 1 for own in batches):
        spread = torch.stack([torch.arange(max(sizes)) % size for size in sizes])
        keys = [f"f{i}" for i in range(len(sizes))]
        options = {"stride_per_key_per_rank": [[size] for size in sizes], "inverse_indices": (keys, spread)}
    features = KeyedJaggedTensor(
        keys=[f"f{i}" for i in range(len(sizes))],
        values=torch.cat([(torch.arange(bag.sum()) * 2 + rank) * 7 % ROWS for bag in bags]),
        lengths=torch.cat(bags),
        **options,
    )
    outputs = model(features.to(model.device))
    sum(
        (out * gaussian(*out.shape, seed=100 + 10 * rank + i).to(out)).sum() for i, out in enumerate(outputs)
    ).backward()
    return [out.detach() for out in outputs], [part.clone() for _, part, _ in local_shards(model)]


def mx4_config(**options):
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig

    return QCommsConfig(CommType.MX4, CommType.MX4, **options)


def check_against_stock(config, dims, batches, lengths=None, **how):
    from torchrec.distributed.fbgemm_qcomm_codec import get_qcomm_codecs_registry

    import mxcomm.torchrec

    stock = step(shard(dims, registry=get_qcomm_codecs_registry(config), **how), batches, lengths)
    assert not mxcomm.stats()
    fused = shard(dims, **how)
    mxcomm.torchrec.compress(fused, config)
    assert_same(step(fused, batches, lengths), stock)
    plain = shard(dims, registry=mxcomm.torchrec.qcomm_codecs_registry(config), **how)
    assert_same(step(plain, batches, lengths), stock)
    assert len(mxcomm.stats()) == 4

    exact = step(shard(dims, **how), batches, lengths)
    assert not torch.equal(exact[0][0], stock[0][0])
    assert not torch.equal(exact[1][0], stock[1][0])
    assert len(mxcomm.stats()) == 4


def check_mx4_against_stock(dims, batches, groups=(8, 16), **how):
    config = mx4_config(mx4_quantize_dim=groups[0], mx4_quantize_dim_bwd=groups[1])
    check_against_stock(config, dims, batches, **how)


@pytest.mark.parametrize(
    ("dims", "batches", "how"),
    [
        ([16, 48, 32], [[8] * 3] * 2, {}),
        ([16, 48], [[3, 3], [7, 7]], {}),
        ([32, 64], [[8] * 2] * 2, {"groups": (None, None)}),
        ([32, 64], [[8] * 2] * 2, {"sharding": "column_wise"}),
        ([16, 32, 16], [[3, 5, 2], [4, 1, 6]], {}),
        ([16] * 3, [[4] * 3] * 2, {"sequence": True, "lengths": [2, 0, 3]}),
        ([16] * 3, [[2] * 3, [5] * 3], {"sequence": True, "lengths": [2, 0, 3]}),
        ([16] * 2, [[4] * 2] * 2, {"sequence": True, "lengths": [2, 0, 3], "sharding": "row_wise"}),
    ],
    ids=[
        "pooled",
        "uneven",
        "defaults",
        "columns",
        "variable",
        "sequence",
        "uneven sequence",
        "row sequence",
    ],
)
def test_results_and_gradients_equal_stock_torchrec_with_mx4(ranks, dims, batches, how):
    ranks(2).run(check_mx4_against_stock, dims, batches, **how)


def check_loss_scale():
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig

    import mxcomm.torchrec

    dims, batches = [16, 48], [[8] * 2] * 2

    def run(fused, scale):
        config = QCommsConfig(CommType.FP16, CommType.FP16, scale, scale)
        model = shard(dims, registry=None if fused else mxcomm.torchrec.qcomm_codecs_registry(config))
        if fused:
            mxcomm.torchrec.compress(model, config)
        return step(model, batches)

    # This scale makes the values subnormal in float16, where their error is far larger, yet bounded.
    coarse, fine = run(True, 2.0**-18), run(True, None)
    assert_same(coarse, run(False, 2.0**-18))
    for results in zip(coarse, fine, strict=True):
        assert 0.002 < (results[0][0] - results[1][0]).abs().max() < 0.01


def test_loss_scales_apply(ranks):
    ranks(2).run(check_loss_scale)


def check_any_shape(dims, batches, lengths=None, sequence=False):
    import mxcomm.torchrec

    model = shard(dims, sequence=sequence)
    mxcomm.torchrec.compress(model)
    outputs, tables = step(model, batches, lengths)
    exact_outputs, exact_tables = step(shard(dims, sequence=sequence), batches, lengths)
    assert_same(outputs, [round_trip(out, "mx4:8") for out in exact_outputs])
    for (i, _, _), table, exact in zip(local_shards(model), tables, exact_tables, strict=True):
        before = gaussian(ROWS, dims[i], seed=i)
        torch.testing.assert_close(before - table, round_trip(before - exact, "mx4:16"), rtol=0, atol=1e-6)
        assert not torch.equal(before, table)


@pytest.mark.parametrize(
    ("dims", "batches"),
    [
        ([12, 20], [[3, 3], [4, 4]]),
        ([8, 24], [[3, 3], [3, 3]]),
        ([12, 20], [[0, 0], [4, 4]]),
        ([12, 12], [[3, 5], [5, 3]]),
        ([12], [[3], [4]]),
    ],
)
def test_fused_exchange_takes_any_shape(ranks, dims, batches):
    ranks(2).run(check_any_shape, dims, batches)


@pytest.mark.parametrize("tables", [1, 3])
def test_fused_sequence_exchange_takes_any_width(ranks, tables):
    ranks(2).run(check_any_shape, [12] * tables, [[3] * tables, [4] * tables], [1, 0, 2], sequence=True)


def check_switching_after_use():
    import mxcomm.torchrec

    model, batches = shard([16, 16]), [[4, 4]] * 2
    step(model, batches)
    for codec in ("e4m3fn:row", "bf16"):
        mxcomm.torchrec.compress(model, codec)
        step(model, batches)
        assert [s.codec for s in mxcomm.stats(reset=True).values()] == [codec] * 2


def test_compress_works_on_a_model_that_has_run(ranks):
    ranks(2).run(check_switching_after_use)


def check_row_wise(batches):
    import mxcomm.torchrec

    model = shard([16, 16], "row_wise")
    mxcomm.torchrec.compress(model)
    outputs, tables = step(model, batches)
    assert_same(outputs, [round_trip(out, "mx4:8") for out in step(shard([16, 16]), batches)[0]])
    for (i, _, window), table in zip(local_shards(model), tables, strict=True):
        assert not torch.equal(table, gaussian(ROWS, 16, seed=i)[window])


@pytest.mark.parametrize("batches", [[[4, 4], [4, 4]], [[3, 3], [5, 5]], [[3, 5], [4, 2]]])
def test_row_wise_tables_are_compressed(ranks, batches):
    ranks(2).run(check_row_wise, batches)


def check_registry_limits():
    from torchrec.distributed.types import CommOp

    from mxcomm.torchrec import compress, qcomm_codecs_registry

    adding = CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER
    with pytest.raises(ValueError, match="adds encoded bytes"):
        qcomm_codecs_registry(comm_ops=[adding])
    misplaced = {adding.name: qcomm_codecs_registry()[CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL.name]}
    with pytest.raises(ValueError, match="adds encoded bytes"):
        step(shard([16], "row_wise", registry=misplaced), [[4], [4]])
    with pytest.raises(ValueError, match="not whole groups of mx4:16"):
        step(shard([8, 24], registry=qcomm_codecs_registry()), [[3, 3], [3, 3]])
    with pytest.raises(ValueError, match="needs to know the rows"):
        qcomm_codecs_registry("int8:row")
    with pytest.raises(mxcomm.MismatchError, match="registry is"):
        step(shard([16, 16], registry=qcomm_codecs_registry(["e5m2", "int8"][dist.get_rank()])), [[4, 4]] * 2)
    with pytest.raises(ValueError, match="no sharded embeddings"):
        compress(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="both directions"):
        compress(shard([16]), mx4_config(), "mx4:8")


def test_what_cannot_work_is_refused(ranks):
    ranks(2).run(check_registry_limits)


def check_registry_shapes(dims, batches):
    from mxcomm.torchrec import qcomm_codecs_registry

    mxcomm.configure(warmup=1)
    model, exact = shard(dims, registry=qcomm_codecs_registry()), shard(dims)
    assert_same(step(model, batches), step(exact, batches))
    assert_same(step(model, batches)[0], [round_trip(out, "mx4:8") for out in step(exact, batches)[0]])


@pytest.mark.parametrize(("dims", "batches"), [([12, 20], [[4, 4]] * 2), ([16, 32], [[0, 0], [4, 4]])])
def test_registry_codecs_pad_and_warm_up(ranks, dims, batches):
    ranks(2).run(check_registry_shapes, dims, batches)


def check_config_translation():
    from fbgemm_gpu.quantize_utils import RoundingMode
    from fbgemm_gpu.split_embedding_configs import SparseType
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig

    import mxcomm.torchrec

    for config, forward, backward in [
        (QCommsConfig(), "none", "none"),
        (QCommsConfig(CommType.FP16, CommType.BF16), "fp16", "bf16"),
        (QCommsConfig(CommType.FP8, CommType.FP8, fp8_quantize_dim=256), "e4m3fn:256", "e5m2:256"),
        (QCommsConfig(CommType.INT8, CommType.FP8, fp8_bwd_uses_143=True), "int8:32", "e4m3fn:32"),
        (mx4_config(mx4_rounding_mode=RoundingMode.nearest), "mx4:32:nearest", "mx4:32:nearest"),
        (mx4_config(mx4_quantize_dim=8, output_dtype=SparseType.BF16), "mx4:8", "mx4:8"),
    ]:
        model = shard([16, 16])
        mxcomm.torchrec.compress(model, config)
        outputs, _ = step(model, [[4, 4]] * 2)
        assert [s.codec for s in mxcomm.stats(reset=True).values()] == [forward, backward]
        assert outputs[0].dtype is (torch.bfloat16 if config.output_dtype else torch.float32)


def test_every_precision_of_a_config_has_a_codec(ranks):
    ranks(2).run(check_config_translation)


def check_backward_hook():
    from torchrec.distributed import dist_data
    from torchrec.distributed.comm_ops import Request

    from mxcomm.torchrec import _fused, _scheme

    _fused.install()
    exchange = dist_data.PooledEmbeddingsAllToAll(
        dist.group.WORLD, [8, 8], codecs=_fused.Fused(_scheme.parse("mx4:8", None))
    )
    x, order = gaussian(4, 8).requires_grad_(), []
    x.register_hook(lambda _: order.append("arrived"))
    awaitable = exchange(x)
    # This is how TorchRec's pipelines find the place for their hook.
    request = awaitable._tensor_awaitable
    assert isinstance(request, Request)
    request.dummy_tensor.register_hook(lambda _: order.append("in flight"))
    awaitable.wait().sum().backward()
    assert order == ["in flight", "arrived"]


def test_a_pipelines_backward_hook_runs_while_the_gradients_travel(ranks):
    ranks(2).run(check_backward_hook)


def check_moved_functions():
    from torchrec.distributed import comm_ops, dist_data

    import mxcomm.torchrec

    model = shard([16, 16])
    mxcomm.torchrec.compress(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist_data, "alltoall_pooled", comm_ops.alltoall_pooled)
        with pytest.warns(match="mxcomm compresses nothing"):
            step(model, [[4, 4]] * 2)
        patch.delattr(dist_data, "alltoall_pooled")
        with pytest.raises(RuntimeError, match="no longer call alltoall_pooled"):
            mxcomm.torchrec._fused.install.__wrapped__()


def test_it_is_said_if_torchrec_goes_around_the_functions_that_are_wrapped(ranks):
    ranks(2).run(check_moved_functions)


def check_on_gpus():
    import mxcomm.torchrec

    for dims, batches, how in [
        ([12, 20], [[3, 3], [4, 4]], {}),
        ([12, 12], [[3, 5], [5, 3]], {}),
        ([16] * 3, [[3] * 3, [4] * 3], {"sequence": True}),
        ([12, 20], [[4, 4]] * 2, {"sharding": "row_wise"}),
    ]:
        model, stock = (shard(dims, device="cuda", **how) for _ in range(2))
        mxcomm.torchrec.compress(model)
        (outputs, tables), (exact_outputs, exact_tables) = step(model, batches), step(stock, batches)
        assert_same(outputs, [round_trip(out, "mx4:8") for out in exact_outputs])
        for (i, _, window), table, exact in zip(local_shards(model), tables, exact_tables, strict=True):
            change = exact.cpu() - gaussian(ROWS, dims[i], seed=i)[window]
            assert 0.01 < (table - exact).norm() / change.norm() < 0.2
    assert all(s.kernel != mxcomm.kernel("cpu") for s in mxcomm.stats().values()) and len(mxcomm.stats()) == 6


@needs_gpu
def test_two_nccl_ranks(ranks):
    ranks(2, "nccl").run(check_on_gpus)
