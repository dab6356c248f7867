"""The ROCm libraries inside PyTorch's wheels."""

from pathlib import Path

import torch

_VARIABLES = {
    "libamdhip64.so": "MXCOMM_HIP_LIBRARY",
    "libamd_smi.so": "MXCOMM_ROCM_SMI_LIBRARY",
    "librocm_smi64.so": "MXCOMM_ROCM_SMI_LIBRARY",
}


def environment() -> dict[str, str]:
    """Points the mxcomm command to the copies that `import torch` has loaded, wherever they lie."""
    if not torch.version.hip:
        return {}
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in lines}
    bundled = Path(torch.__file__).with_name("lib").iterdir()
    paths = [*bundled, *loaded]  # The last one that fits wins.
    return {
        var: str(path) for name, var in _VARIABLES.items() for path in paths if path.name.startswith(name)
    }
