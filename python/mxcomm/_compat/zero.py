"""The adapter for ZeroRedundancyOptimizer, tested on PyTorch 2.11 to 2.16.

After each step every rank broadcasts the parameters that it has updated.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from . import patch, tap
from .request import Request, key_of


def serve_all(handler: tap.Taker) -> None:
    """Gives `handler` the broadcasts of weights, with their keys."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def broadcast(stock: Callable[..., Any], optimizer: object, *args: Any, **kwargs: Any) -> Any:
        order = itertools.count()

        def take(request: Request) -> dist.Work | None:
            request.key = key_of(optimizer, (request.peer, next(order)))
            return handler(request)

        with tap.declared(take):
            return stock(optimizer, *args, **kwargs)

    patch.wrap(ZeroRedundancyOptimizer, "_broadcast_params_from_rank", broadcast)
