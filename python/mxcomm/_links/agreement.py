"""How ranks say what they disagree on.

Every plan has a balance, and the ranks' balances sum to zero when they agree. So one integer from each rank
tells all of them, and the rest is needed only for the error.
"""

import contextlib
import datetime
import hashlib
import json
from typing import Any

import torch.distributed as dist

from .._native.plan import Plan

_TIMEOUT = datetime.timedelta(seconds=20)


class MismatchError(RuntimeError):
    """Ranks disagree on a collective's sizes, types, codecs or settings. Nothing was written."""


class Facts:
    """What all ranks must have in common in a call, whatever its sizes."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.text = json.dumps(facts, default=str, sort_keys=True)
        self.digest = int.from_bytes(hashlib.blake2b(self.text.encode(), digest_size=8).digest(), "little")


def explain(store: dist.Store | None, rank: int, facts: Facts, plan: Plan) -> MismatchError:
    """Words the error. All ranks call it together, and use the store because the group is in doubt."""
    account = plan.account(legs=True)
    own = {"facts": json.loads(facts.text), "sends": account["sends"], "expects": account["expects"]}
    difference = ""
    with contextlib.suppress(RuntimeError):  # A peer, or the store with it, has gone.
        difference = "" if store is None else _compare(store, rank, own)
    summary = f"rank {rank} has {facts.text}, sends {own['sends']} and expects {own['expects']}"
    return MismatchError(f"mxcomm: ranks disagree: {difference or summary}")


def _compare(store: dist.Store, rank: int, own: dict[str, Any]) -> str:
    """The last rank to add its account compares them all, and the others read only its finding."""
    occasion = store.add(f"mxcomm/mismatches/{rank}", 1)
    store = dist.PrefixStore(f"mxcomm/mismatch/{occasion}", store)
    store.append("accounts", json.dumps([rank, own]) + "\n")  # type: ignore[attr-defined]
    if store.add("arrived", 1) == len(own["sends"]):
        accounts = dict(map(json.loads, store.get("accounts").splitlines()))
        store.set("difference", json.dumps(_difference([accounts[rank] for rank in sorted(accounts)])))
    store.wait(["difference"], _TIMEOUT)
    return json.loads(store.get("difference"))  # type: ignore[no-any-return]


def _difference(accounts: list[dict[str, Any]]) -> str:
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
    return ""
