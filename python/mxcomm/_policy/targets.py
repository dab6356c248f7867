"""The kinds of traffic in a training job, and the codecs that suit each."""

from collections.abc import Mapping

from . import names

GRADIENTS, WEIGHTS, EMBEDDINGS, ALL_TO_ALL = "gradients", "weights", "embeddings", "all_to_all"
DEFAULTS = {GRADIENTS: names.BACKWARD, WEIGHTS: "int8:128", EMBEDDINGS: names.FORWARD, ALL_TO_ALL: "none"}
"""Any other target is a mesh dimension, which is exact by default."""

SCRIPT = "the script's own"
"""Stands for a target in the report, where the script itself calls mxcomm."""

MIN_BYTES = 64 << 10

CANDIDATES = ("rot2", "rot3", "rot4", "mx4:16", "mx4:8", "rot6", "rot8", "int8:128", "e4m3fn:128", "bf16")

# The greatest relative error, and the codecs in the order of preference. Training bears the error of MX4
# in gradients and embeddings, but not in weights; activations are held to the weights' limit.
_FINE = 0.02, ("int8:128", "rot8")
_LADDERS = {
    GRADIENTS: (0.15, (names.BACKWARD, "rot4", "int8:128")),
    EMBEDDINGS: (0.15, (names.FORWARD, "rot4", "int8:128")),
}


def advise(target: str, errors: Mapping[str, float]) -> str:
    """Returns the codec for a target whose sampled values had these errors."""
    limit, ladder = _LADDERS.get(target, _FINE)
    return next((codec for codec in ladder if codec in errors and errors[codec] <= limit), "none")
