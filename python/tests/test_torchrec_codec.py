"""The registry's codec takes what FBGEMM's own does."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from support import assert_same, gaussian, need_module
from test_torchrec import shard, step

need_module("torchrec")

SLOT = "POOLED_EMBEDDINGS_ALL_TO_ALL"


def config(precision, **options):
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig

    return QCommsConfig(CommType[precision], CommType[precision], **options)


def check_direct_use(precision, error):
    from torchrec.distributed.fbgemm_qcomm_codec import get_qcomm_codecs

    import mxcomm.torchrec

    theirs = get_qcomm_codecs(config(precision)).forward
    ours = mxcomm.torchrec.qcomm_codecs_registry(config(precision))[SLOT].forward
    ours = copy.deepcopy(pickle.loads(pickle.dumps(ours)))
    if dist.get_rank():  # No call may need the other rank.
        return
    for x in (
        gaussian(64),
        gaussian(4, 32),
        gaussian(3, 7),
        gaussian(32, 4).t(),
        gaussian(64).requires_grad_(),
    ):
        for ctx in None, theirs.create_context(), ours.create_context():
            data = ours.encode(input_tensor=x, ctx=ctx)
            back = ours.decode(input_tensor=data, ctx=ctx)
            assert (data.dtype, back.dtype) == (ours.quantized_dtype, torch.float32)
            assert (back.flatten()[: x.numel()] - x.flatten()).norm() <= error * x.norm()
            if precision in ("FP32", "FP16", "BF16"):
                assert_same(back, theirs.decode(theirs.encode(x)))
                assert back.requires_grad == x.requires_grad
            if x.numel() % 32 == 0:
                assert ours.calc_quantized_size(input_len=x.numel(), ctx=ctx) == data.numel()
    for x in gaussian(24), gaussian(2, 64):
        arguments = {"input_tensor": x, "dim_per_rank": [64, 32], "my_rank": 0}
        assert ours.padded_size(**arguments, qcomm_ctx=ours.create_context()) == theirs.padded_size(
            **arguments, qcomm_ctx=theirs.create_context()
        )


@pytest.mark.parametrize(
    ("precision", "error"), [("FP32", 0), ("FP16", 0.001), ("BF16", 0.01), ("INT8", 0.02), ("MX4", 0.2)]
)
def test_any_tensor_and_any_context(ranks, precision, error):
    ranks(2).run(check_direct_use, precision, error)


def check_odd_shapes(precision, sharding):
    from torchrec.distributed.fbgemm_qcomm_codec import get_qcomm_codecs_registry
    from torchrec.distributed.types import CommOp

    import mxcomm.torchrec

    slots = None if sharding == "table_wise" else [CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER]
    registries = (
        mxcomm.torchrec.qcomm_codecs_registry(config(precision), comm_ops=slots),
        get_qcomm_codecs_registry(config(precision)),
    )
    for batches in [[[3, 3], [3, 3]], [[3, 5], [4, 2]]][
        : 1 if slots else 2
    ]:  # gloo gathers no uneven shards.
        assert_same(*(step(shard([12, 20], sharding, registry=registry), batches) for registry in registries))


@pytest.mark.parametrize(("precision", "sharding"), [("BF16", "table_wise"), ("FP16", "row_wise")])
def test_what_has_no_groups_serves_any_shape_and_slot(ranks, precision, sharding):
    ranks(2).run(check_odd_shapes, precision, sharding)
