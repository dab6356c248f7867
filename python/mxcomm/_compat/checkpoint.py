"""Lets distributed checkpoint keep a state that differs between ranks.

It takes every plain value for a replica and saves one rank's, and loads only the keys that a fresh object
already has. So a state that is recognised here becomes one item, under a key that names the rank.
"""

import functools
import operator
import warnings
from collections.abc import Mapping
from typing import Any


@functools.cache
def keep_by_rank(fields: frozenset[str]) -> None:
    """Recognises, from now on, the dictionaries with just these keys, which are those of error feedback."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

    def wrap(kind: Any, loads: bool) -> None:
        stock = kind.set_up_planner

        @functools.wraps(stock)
        def set_up_planner(planner: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
            stock(planner, state_dict, *args, **kwargs)
            for path in [
                path[:-1] for path in planner.mappings.values() if len(path) > 1 and path[-1] == "rank"
            ]:
                state = functools.reduce(operator.getitem, path, state_dict)
                if isinstance(state, Mapping) and state.keys() == fields:
                    _make_one_item(planner, path, state, loads)

        kind.set_up_planner = set_up_planner

    wrap(DefaultSavePlanner, loads=False)
    wrap(DefaultLoadPlanner, loads=True)


def _make_one_item(planner: Any, path: tuple[Any, ...], state: Mapping[str, Any], loads: bool) -> None:
    items, paths = planner.state_dict, planner.mappings
    for key in [key for key, inner in paths.items() if inner[: len(path)] == path]:
        del items[key], paths[key]
    key = f"{'.'.join(map(str, path))}.rank_{state['rank']}"
    if not loads or key in planner.metadata.state_dict_metadata:
        items[key], paths[key] = state, path
        return
    warnings.warn(
        f"mxcomm: the checkpoint has no {key}, as when it is of fewer ranks: "
        "error feedback starts anew here, which loses one step's rounding error",
        stacklevel=2,
    )
    state["residuals"].clear()
    state["scales"].clear()
