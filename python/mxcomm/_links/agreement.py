"""How ranks say what they disagree on.

Every plan has a balance, and the ranks' balances sum to zero when they agree. So one integer from each rank
tells all of them, and the rest is needed only for the error.
"""

import datetime
import hashlib
import json
from typing import Any

import torch.distributed as dist

from .._native.plan import Plan

_PATIENCE = datetime.timedelta(seconds=20)


class MismatchError(RuntimeError):
    """Ranks disagree on a collective's sizes, types, codecs or settings. Nothing was written."""


class Facts:
    """What all ranks must have in common in a call, whatever its sizes."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.text = json.dumps(facts, default=str, sort_keys=True)
        self.digest = int.from_bytes(hashlib.blake2b(self.text.encode(), digest_size=8).digest(), "little")


def explain(store: dist.Store | None, rank: int, facts: Facts, plan: Plan) -> MismatchError:
    """Compares all ranks' accounts, which travel by the store because the group's state is in doubt."""
    account = plan.account(legs=True)
    own = {"facts": json.loads(facts.text), "sends": account["sends"], "expects": account["expects"]}
    accounts = []
    try:
        if store is not None:
            occasion = store.add(f"mxcomm/mismatches/{rank}", 1)
            keys = [f"mxcomm/mismatch/{occasion}/{peer}" for peer in range(len(own["sends"]))]
            store.set(keys[rank], json.dumps(own))
            store.wait(keys, _PATIENCE)
            accounts = [json.loads(store.get(key)) for key in keys]
    except RuntimeError:  # A peer, or the store with it, has gone.
        pass
    summary = f"rank {rank} has {facts.text}, sends {own['sends']} and expects {own['expects']}"
    return MismatchError(f"mxcomm: ranks disagree: {_difference(accounts) or summary}")


def _difference(accounts: list[dict[str, Any]]) -> str | None:
    for rank, other in enumerate(accounts):
        if (a := accounts[0]["facts"]) != (b := other["facts"]):
            return "; ".join(
                f"{key} is {a.get(key)} on rank 0 and {b.get(key)} on rank {rank}"
                for key in sorted(a.keys() | b.keys())
                if a.get(key) != b.get(key)
            )
    for src, sender in enumerate(accounts):
        for dst, receiver in enumerate(accounts):
            if (sent := sender["sends"][dst]) != (expected := receiver["expects"][src]):
                return f"rank {src} sends {sent} to rank {dst}, which expects {expected}"
    return None
