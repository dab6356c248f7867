"""The kinds of traffic in a training job, and the codecs that suit each."""

from collections.abc import Mapping

from . import names

GRADIENTS, WEIGHTS, EMBEDDINGS, ALL_TO_ALL = "gradients", "weights", "embeddings", "all_to_all"
BROADCASTS = "broadcasts"
DEFAULTS = {
    GRADIENTS: names.BACKWARD,
    WEIGHTS: names.DELTA,
    EMBEDDINGS: names.FORWARD,
    ALL_TO_ALL: "none",
    BROADCASTS: "none",
}
"""Any other target is a mesh dimension, which is exact by default."""

SCRIPT = "the script's own"
"""Stands for a target in the report, where the script itself calls mxcomm."""

MIN_BYTES = 64 << 10

CANDIDATES = ("rot2", "rot3", "rot4", "mx4:16", "mx4:8", "rot6", "rot8", "int8:128", "e4m3fn:128", "bf16")

# The greatest relative error, and the codecs in the order of preference. Training bears the error of MX4
# in gradients and embeddings. Activations are held to a finer limit.
_FINE = 0.02, ("int8:128", "rot8")
_LADDERS: dict[str, tuple[float, tuple[str, ...]]] = {
    GRADIENTS: (0.15, (names.BACKWARD, "rot4", "int8:128")),
    EMBEDDINGS: (0.15, (names.FORWARD, "rot4", "int8:128")),
}


def advise(target: str, errors: Mapping[str, float]) -> str:
    """Returns the codec for a target whose sampled values had these errors."""
    if target in (WEIGHTS, BROADCASTS):  # No error is safe in weights.
        return names.DELTA
    limit, ladder = _LADDERS.get(target, _FINE)
    return next((codec for codec in ladder if codec in errors and errors[codec] <= limit), "none")


def rounded_weights(codec: str) -> str:
    """Returns the warning for a user who has named a lossy codec for weights."""
    return (
        f"with {codec} for weights, a pass sees other weights than the optimizer holds, and passes can "
        "differ from each other. That breaks the ratios of reinforcement learning, and recomputed experts "
        "may route differently"
    )
