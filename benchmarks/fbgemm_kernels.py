"""Times mxcomm's GPU kernels beside FBGEMM's installed Triton kernels, and compares their results.

    python benchmarks/fbgemm_kernels.py [SECTION...]

It needs PyTorch, Triton, fbgemm-gpu and, for the section "shapes", a GPU with 40 GB. The floor is
bytes read plus written over the bandwidth of a device copy in the same run. The exit status is 1
if any result differs.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise, product

import torch
from fbgemm_gpu.triton.common import RoundingMode
from fbgemm_gpu.triton.quantize import triton_dequantize_mx4, triton_quantize_mx4
from torch import Tensor

import mxcomm
from mxcomm._native.codec import describe
from mxcomm._native.tensors import Piece, view
from pieces import decode_pieces, encode_pieces

# Values and group size, from production All2All traffic.
SHAPES = [(1_409_400_832, 16), (2_329_119_232, 8), (2_381_231_104, 8), (2_421_580_288, 8), (1_409_286_144, 8)]
VALUES = 1 << 28
DTYPES = (torch.float32, torch.bfloat16)


def gaussian(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def milliseconds(job: Callable[[], object]) -> float:
    """Returns the median device time of a job, with the stream kept full."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    job()
    for mark in marks:
        job()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def peer_encode(x: Tensor, group: int) -> Tensor:
    return triton_quantize_mx4(x, group, rounding_mode=RoundingMode.even)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(-1).view(torch.uint8), b.view(-1).view(torch.uint8))


def side_by_side(widths: Sequence[int], values: int = VALUES) -> list[Piece]:
    total = sum(widths)
    return [
        Piece(end - w, values // total, w, total) for w, end in zip(widths, accumulate(widths), strict=True)
    ]


def stacked(rows: Sequence[int], width: int) -> list[Piece]:
    return [Piece((end - n) * width, n, width, width) for n, end in zip(rows, accumulate(rows), strict=True)]


def matches_cpu(codec: str, x: Tensor, piece: Piece, data: Tensor, decoded: Tensor) -> bool:
    """Compares the last million values of the last piece with the CPU kernels."""
    rows, cols = min(piece.rows, max(2**20 // piece.cols, 1)), min(piece.cols, 2**20)
    tail = view(x, piece)[-rows:, -cols:].cpu()
    want = mxcomm.encode(tail, codec)
    return same_bits(data[-len(want) :].cpu(), want) and same_bits(
        view(decoded, piece)[-rows:, -cols:].contiguous().cpu(),
        mxcomm.decode(want, codec, tail.shape, x.dtype),
    )


class Benchmark:
    def __init__(self) -> None:
        self.all_same = True
        src = gaussian(4 * VALUES)
        self.bytes_per_ms = 2 * src.nbytes / milliseconds(partial(torch.empty_like(src).copy_, src))
        print(
            f"{torch.cuda.get_device_name()}, {mxcomm.kernel('cuda')},",
            f"copy {self.bytes_per_ms / 1e9:.2f} TB/s",
        )

    def verdict(self, same: bool) -> str:
        self.all_same &= same
        return "same" if same else "DIFFERENT"

    def measure(
        self, label: str, codec: str, x: Tensor, pieces: Sequence[Piece], peer_group: int = 0
    ) -> None:
        """Prints times in ms, and in brackets as multiples of the floor."""
        data, out = encode_pieces(codec, x, pieces), torch.full_like(x, torch.nan)
        floor = (sum(p.rows * p.cols for p in pieces) * x.itemsize + len(data)) / self.bytes_per_ms

        def timed(job: Callable[[], object]) -> str:
            took = milliseconds(job)
            return f"{took:6.3f} ({took / floor:.2f})"

        line = f"{label:22} {codec:17} {str(x.dtype)[6:]:8} floor {floor:.3f}"
        line += f"  encode {timed(partial(encode_pieces, codec, x, pieces, data))}"
        line += f"  decode {timed(partial(decode_pieces, codec, out, data, pieces))}"
        line += f"  CPU {self.verdict(matches_cpu(codec, x, pieces[-1], data, out))}"
        if peer_group:
            encode = partial(peer_encode, x, peer_group)
            decode = partial(triton_dequantize_mx4, data, peer_group, output_dtype=x.dtype)
            same = same_bits(encode(), data) and same_bits(decode(), out)
            line += f"  FBGEMM encode {timed(encode)} decode {timed(decode)} {self.verdict(same)}"
        print(line)

    def shapes(self) -> None:
        # Largest first, so that PyTorch can reuse its memory.
        for values, group in sorted(SHAPES, reverse=True):
            self.measure(f"{values:,}", f"mx4:{group}", gaussian(values), stacked([1], values), group)

    def bfloat16(self) -> None:
        for values, group in SHAPES[0], SHAPES[4]:
            x = gaussian(values, dtype=torch.bfloat16)
            self.measure(f"{values:,}", f"mx4:{group}", x, stacked([1], values), group)

    def awkward(self) -> None:
        draw = random.Random(0).randint
        layouts = {
            "8 peers of width 100": side_by_side([100] * 8),
            "8 peers of width 36": side_by_side([36] * 8),
            "8 widths, 20 to 48": side_by_side(range(20, 52, 4)),
            "72 widths, 4 to 256": side_by_side([4 * draw(1, 64) for _ in range(72)]),
            "72 widths, 1 to 256": side_by_side([draw(1, 256) for _ in range(72)]),
            "72 batches, width 36": stacked([draw(50_000, 100_000) for _ in range(72)], 36),
            "72 batches, width 37": stacked([draw(50_000, 100_000) for _ in range(72)], 37),
        }
        for dtype in DTYPES:
            x = gaussian(VALUES, dtype=dtype)
            for label, pieces in layouts.items():
                for codec in "mx4:8", "mx4:16":
                    self.measure(label, codec, x, pieces)

    def formats(self) -> None:
        fp8 = [
            f"{form}:{group}" for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz") for group in (32, "row")
        ]
        for dtype in DTYPES:
            x = gaussian(4 * VALUES, dtype=dtype)
            for codec in ["mx4:8", "mx4:16", *fp8, "int8:32", "bf16", "fp16", "none"]:
                self.measure("rows of 256", codec, x, stacked([len(x) // 256], 256))
            for width in 768, 8192, 65536, 262144, 8191:
                self.measure(f"rows of {width}", "e4m3fn:row", x, stacked([len(x) // width], width))

    def rotated(self) -> None:
        for dtype in DTYPES:
            x = gaussian(2 * VALUES, dtype=dtype)
            for bits in 2, 3, 4, 5, 6, 8:
                self.measure("one row", f"rot{bits}", x, stacked([1], len(x)))
            for width in 16, 32, 64, 128, 37, 200:
                self.measure(f"8 peers of width {width}", "rot4", x, side_by_side([width] * 8))

    def sums(self) -> None:
        """The last pass of a reduce-scatter of bfloat16 values."""
        for terms, codec in product((2, 8, 72), ("mx4:16", "rot4", "rot8")):
            x = gaussian(terms, VALUES // terms // 128 * 128)
            data, out = encode_pieces(codec, x, stacked([terms], len(x[0]))), x[0].bfloat16()
            took = milliseconds(partial(decode_pieces, codec, out, data, stacked([1], len(out)), terms=terms))
            decode_pieces(codec, x, data, stacked([terms], len(out)))
            same = same_bits(reduce(torch.add, x).bfloat16(), out)
            floor = (len(data) + out.nbytes) / self.bytes_per_ms
            print(f"{terms:2} terms {codec:6} {took:.3f} ({took / floor:.2f})  {self.verdict(same)}")

    def pooled(self) -> None:
        """One rank's four passes, with its own bytes standing in for those that it would receive."""
        ranks, batch, width = 8, 8192, 4096
        embeddings, gradient = gaussian(ranks * batch, width), gaussian(batch, ranks * width)
        by_rows, by_columns = stacked([batch] * ranks, width), side_by_side([width] * ranks, gradient.numel())

        def ours() -> tuple[Tensor, Tensor]:
            out, back = torch.empty_like(gradient), torch.empty_like(embeddings)
            decode_pieces("mx4:8", out, encode_pieces("mx4:8", embeddings, by_rows), by_columns)
            decode_pieces(
                "mx4:16", back, encode_pieces("mx4:16", gradient, by_columns), by_rows, factor=1 / ranks
            )
            return out, back

        def theirs() -> tuple[Tensor, Tensor]:
            # The passes that TorchRec's alltoall_pooled makes around a codec.
            received = triton_dequantize_mx4(peer_encode(embeddings.view(-1), 8), 8)
            out = torch.cat(received.view(ranks, batch, width).unbind(), dim=1)
            by_peer = torch.cat([part.contiguous().view(-1) for part in gradient.split(width, dim=1)])
            return out, triton_dequantize_mx4(peer_encode(by_peer, 16), 16).div_(ranks)

        same = all(map(same_bits, ours(), theirs()))
        moved = sum(
            embeddings.nbytes + describe(codec).size(ranks * batch, width) for codec in ("mx4:8", "mx4:16")
        )
        mine, peer = milliseconds(ours), milliseconds(theirs)
        print(f"8 ranks of 8192 x 4096: floor {2 * moved / self.bytes_per_ms:.3f}  mxcomm {mine:.3f}", end="")
        print(f"  FBGEMM {peer:.3f}  {peer / mine:.2f} times faster  {self.verdict(same)}")

    def small(self) -> None:
        """A caller's time for 65,536 values, where the launch is most of the cost."""
        x = gaussian(1 << 16)
        jobs = [partial(mxcomm.encode, x, "mx4:8"), partial(peer_encode, x, 8)]
        same = same_bits(jobs[0](), jobs[1]())

        def microseconds(job: Callable[[], Tensor]) -> float:
            start = time.perf_counter()
            job()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e6

        mine, peer = map(statistics.median, zip(*[map(microseconds, jobs) for _ in range(2000)], strict=True))
        print(f"encode and wait: mxcomm {mine:.1f} us  FBGEMM {peer:.1f} us  ratio {mine / peer:.2f}", end="")
        print(f"  {self.verdict(same)}")


def main() -> int:
    sections = ["shapes", "pooled", "bfloat16", "awkward", "formats", "rotated", "sums", "small"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}")
    chosen = parser.parse_args().sections or sections
    if unknown := set(chosen) - set(sections):
        parser.error(f"unknown section {min(unknown)!r}: choose from {', '.join(sections)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    torch.manual_seed(0)
    benchmark = Benchmark()
    for section in chosen:
        print(f"\n{section}")
        getattr(benchmark, section)()
    return 0 if benchmark.all_same else 1


if __name__ == "__main__":
    sys.exit(main())
