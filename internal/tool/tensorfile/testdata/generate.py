"""Write this folder's samples with NumPy, safetensors and PyTorch: python generate.py.

Value i of every tensor, in C order, is (i % 31 - 15) / 4, which each type holds exactly.
"""

import math
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import numpy.typing as npt
import safetensors.torch
import torch


def ramp(dtype: npt.DTypeLike, *shape: int) -> npt.NDArray[np.generic]:
    return ((np.arange(math.prod(shape)) % 31 - 15) / 4).astype(dtype).reshape(shape)


def main() -> None:
    os.chdir(Path(__file__).parent)
    for order, prefix in (("little", "<"), ("big", ">")):
        for width in (2, 4, 8):
            np.save(f"float{8 * width}_{order}.npy", ramp(f"{prefix}f{width}", 5, 7))
    np.save("bfloat16.npy", ramp(ml_dtypes.bfloat16, 5, 7))
    np.save("fortran.npy", np.asfortranarray(ramp(">f8", 3, 1, 4, 5)))
    np.save("scalar.npy", ramp("f4"))
    np.save("empty.npy", ramp("f4", 0, 7))
    np.save("vector.npy", ramp("f4", 35))
    np.save("int32.npy", ramp("i4", 5, 7))
    np.save("objects.npy", np.array([ramp("f4", 2), ramp("f4", 3)], dtype=object))
    ramp("<f4", 35).tofile("raw.f32")
    for version in (2, 3):
        with open(f"version{version}.npy", "wb") as file:
            np.lib.format.write_array(file, ramp("f4", 5, 7), version=(version, 0))

    arrays = {
        "half": ramp("f2", 5, 7),
        "ids": ramp("i8", 3),
        "größe/fortran": np.asfortranarray(ramp("f4", 6, 5)),
        "records": np.zeros(2, dtype=[("shape", "f4"), ("descr", "i2")]),
        "words": np.array(["a", "bc"]),
        "objects": np.array([None]),
        "scalar": ramp("f8"),
        "empty": np.asfortranarray(ramp("f4", 4, 0, 3)),
    }
    np.savez("stored.npz", allow_pickle=True, **arrays)
    np.savez_compressed("compressed.npz", allow_pickle=True, **arrays)

    matrix = torch.from_numpy(ramp("f4", 5, 7))
    tensors = {
        "f64": matrix.double(),
        "ids": torch.arange(3),
        "f32": matrix,
        "scalar": torch.tensor(-3.75),
        "empty": torch.zeros(0, 7),
        "bf16": matrix.bfloat16(),
        "f16": matrix.half(),
        "fp8": matrix.to(torch.float8_e4m3fn),
        "mask": matrix > 0,
    }
    safetensors.torch.save_file(tensors, "model.safetensors", metadata={"format": "pt"})
    torch.save({"w": matrix}, "zip.pt")
    torch.save({"w": matrix}, "legacy.pt", _use_new_zipfile_serialization=False)
    Path("list.pkl").write_bytes(pickle.dumps([1.0, 2.0]))


if __name__ == "__main__":
    main()
