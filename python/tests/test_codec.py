import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mxcomm
from mxcomm._native import tensors
from support import ROOT, assert_same, gaussian, round_trip
from test_all_to_all import CODECS


@pytest.mark.parametrize("group", [8, 16, 32])
def test_bytes_and_values_are_fbgemms(group):
    def load(suffix, dtype):
        return torch.from_numpy(np.fromfile(ROOT / f"compress/testdata/heavy_tail.{suffix}", dtype))

    x, data = load("f32", "<f4").view(8, 8, 64), load(f"g{group}.even.mx4", "u1")
    assert_same(mxcomm.encode(x, f" MX4:{group} "), data)
    assert_same(mxcomm.encode(x, f"mx4:{group}:floor"), load(f"g{group}.floor.mx4", "u1"))
    assert_same(
        mxcomm.decode(data, f"mx4:{group}", x.shape), load(f"g{group}.even.decoded.f32", "<f4").view_as(x)
    )


@pytest.mark.parametrize("form", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_fp8_is_pytorchs_cast_at_scale_one(form):
    dtype = getattr(torch, f"float8_{form}")
    x = gaussian(100) * 10
    x[0] = torch.finfo(dtype).max
    expected = torch.cat([x.to(dtype).view(torch.uint8), torch.ones(1).view(torch.uint8)])
    assert_same(mxcomm.encode(x, f"{form}:row"), expected)


@pytest.mark.parametrize(
    ("codec", "dtype"), [("none", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)]
)
def test_casts_are_pytorchs(codec, dtype):
    x = gaussian(5, 7)
    assert_same(mxcomm.encode(x, codec), x.to(dtype).view(torch.uint8).flatten())


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_tensors_act_as_their_float32_values(codec, dtype):
    x = gaussian(5, 100, dtype=dtype)
    assert_same(round_trip(x, codec), round_trip(x.float(), codec).to(dtype))
    assert (round_trip(x, codec) - x).float().norm() < 0.2 * x.float().norm()


@pytest.mark.parametrize("codec", ["mx4:8", "int8:row", "bf16", "rot2"])
@pytest.mark.parametrize("shape", [(), (0,), (0, 64), (3, 0), (2, 3, 13)])
def test_any_shape(codec, shape):
    assert_same(round_trip(torch.zeros(shape), codec), torch.zeros(shape))


def test_any_strides():
    x = gaussian(12, 20)
    negated = torch.complex(x, x).conj().imag[:1, :1]
    for view in (x.t(), x[3:], x[:, 5:], x[:1].expand(4, 20), negated, torch.nn.Parameter(x)):
        assert_same(mxcomm.encode(view), mxcomm.encode(torch.tensor(view.tolist())))


def test_a_seed_and_step_fix_the_draws():
    x, codec = gaussian(4096), "mx4:16:stochastic=5"
    assert_same(mxcomm.encode(x, codec, step=1), mxcomm.encode(x, codec, step=1))
    assert not torch.equal(mxcomm.encode(x, codec, step=1), mxcomm.encode(x, codec, step=2))


@pytest.mark.parametrize("codec", ["mx4:8", "e5m2:row", "rot5"])
def test_one_compiled_graph_serves_all_shapes(codec):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: round_trip(x * 2, codec) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    compiled(gaussian(3, 20))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (gaussian(3, 20), gaussian(7, 33)):
            assert_same(compiled(x), round_trip(x * 2, codec) + 1)


def test_inductor_compiles_the_ops():
    x = gaussian(20, 12)
    assert_same(torch.compile(round_trip, fullgraph=True)(x, "mx4:8"), round_trip(x, "mx4:8"))


def test_a_tensor_with_history_is_detached_in_compiled_code_too():
    x = gaussian(4, 8).requires_grad_()
    for function in (round_trip, torch.compile(round_trip, fullgraph=True, backend="aot_eager")):
        assert not function(x, "mx4:8").requires_grad


def test_the_ops_are_well_formed():
    x = gaussian(3, 20)
    torch.library.opcheck(torch.ops.mxcomm.encode, (x, "mx4:8", 0))
    torch.library.opcheck(torch.ops.mxcomm.decode, (mxcomm.encode(x), "mx4:8", x.shape, torch.bfloat16))
    with FakeTensorMode():
        assert mxcomm.encode(torch.empty(3, 20)).shape == (45,)


def freed():
    x = torch.ones(8)
    x.untyped_storage().resize_(4)
    return x


FIVE = torch.zeros(5, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: mxcomm.encode(torch.ones(8), "mx5"), ValueError, "e4m3fnuz"),
        (lambda: mxcomm.encode(torch.ones(8), "mx4:8\0"), ValueError, "unknown codec"),
        (lambda: mxcomm.encode(torch.ones(8), 8), TypeError, "a codec is a name"),
        (lambda: mxcomm.encode(torch.ones(8).double()), TypeError, "not torch.float64"),
        (lambda: mxcomm.encode(torch.ones(8).long()), TypeError, "not torch.int64"),
        (lambda: mxcomm.encode(torch.ones(8).to_sparse()), TypeError, "dense"),
        (lambda: mxcomm.encode(torch.ones(8, device="meta")), ValueError, "not on meta"),
        (lambda: mxcomm.encode(freed()), ValueError, "freed"),
        (lambda: mxcomm.decode(FIVE, "mx4:8", [16]), ValueError, "takes 10 bytes as mx4:8, not 5"),
        (lambda: mxcomm.decode(FIVE, "mx4:8", [2**40, 2**20]), ValueError, "not 5"),
        (lambda: mxcomm.decode(FIVE, "mx4:8", [-1, -8]), ValueError, "negative"),
        (lambda: mxcomm.decode(FIVE.float(), "mx4:8", [8]), TypeError, "uint8"),
        (lambda: mxcomm.decode(FIVE, "mx4:8", [8], torch.int32), TypeError, "not torch.int32"),
    ],
)
def test_bad_input_raises(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


def test_cpu_kernels_follow_pytorchs_threads():
    told, before, library = [], torch.get_num_threads(), tensors.library()
    stock = library.mxcomm_threads
    with mock.patch.object(library, "mxcomm_threads", lambda n: (told.append(n), stock(n))):
        for threads in (3, 3, 1, before):
            torch.set_num_threads(threads)
            mxcomm.encode(torch.ones(8))
    assert told[:2] == [3, 1]
