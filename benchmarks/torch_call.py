"""Times one small encode and decode from Python on a GPU, beside FBGEMM's Triton kernels.

    python benchmarks/torch_call.py [--values 65536]

At this size the time is the host's: Python, the checks and the launch.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from fbgemm_gpu.triton.common import RoundingMode
from fbgemm_gpu.triton.quantize import triton_dequantize_mx4, triton_quantize_mx4

import mxcomm


def microseconds(call: Callable[[], object], repeats: int = 500) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--values", type=int, default=65_536, help="a multiple of 8")
    x = torch.randn(parser.parse_args().values, device="cuda")
    data = mxcomm.encode(x, "mx4:8")
    pairs = {
        "encode": (
            lambda: mxcomm.encode(x, "mx4:8"),
            lambda: triton_quantize_mx4(x, 8, rounding_mode=RoundingMode.even),
        ),
        "decode": (lambda: mxcomm.decode(data, "mx4:8", x.shape), lambda: triton_dequantize_mx4(data, 8)),
    }
    print(f"{torch.cuda.get_device_name()}, {mxcomm.kernel('cuda')}, {len(x)} float32 values, mx4:8")
    for name, (ours, theirs) in pairs.items():
        wrong = (ours() != theirs()).sum().item()
        rounds = [(microseconds(ours), microseconds(theirs)) for _ in range(7)]
        a, b = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: mxcomm {a:.1f} us, FBGEMM {b:.1f} us, ratio {a / b:.2f}, {wrong} differ")


if __name__ == "__main__":
    main()
