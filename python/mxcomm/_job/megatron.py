"""Connects the adapter for Megatron-core to the router."""

import functools

from .._compat import megatron, megatron_layers
from .._compat.request import Request
from .._policy.targets import ALL_TO_ALL, WEIGHTS
from . import declared
from .router import Router


def watch(router: Router) -> None:
    megatron.serve_all(
        functools.partial(declared.serve, router, "Megatron"),
        router.see_names,
        functools.partial(_refuse_rounded_weights, router),
        functools.partial(router.note_unknown, "the traffic of Megatron's gradients"),
    )
    megatron_layers.name_all(functools.partial(_target, router))


def _refuse_rounded_weights(router: Router) -> None:
    if router.options.rounds_weights():
        raise ValueError(
            "mxcomm: Megatron's distributed optimizer gathers weights into the model itself, so "
            f"checkpoints would keep the rounding of {router.options.codec(WEIGHTS)}. "
            "Give weights the codec delta or none"
        )


def _target(router: Router, dimension: str, request: Request) -> str:
    """The target all_to_all covers the experts' tokens too, unless their own dimension is named."""
    chosen = router.options.compress
    is_covered = request.name == "all_to_all" and ALL_TO_ALL in chosen and dimension not in chosen
    return ALL_TO_ALL if is_covered else dimension
