"""How ranks find out that they disagree about a call, and say how.

Each rank adds a hash for every message that it sends and subtracts one for every message that it expects.
The ranks' balances sum to zero when they agree, so one integer a rank tells all of them.
"""

import dataclasses
import datetime
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

_PATIENCE = datetime.timedelta(seconds=20)


class MismatchError(RuntimeError):
    """Ranks disagree on a collective's sizes, types, codecs or settings. Nothing was written."""


@dataclasses.dataclass(frozen=True)
class Claim:
    """One rank's account of a call."""

    rank: int
    facts: str  # JSON, the same on all ranks
    sends: Sequence[str]  # by peer
    expects: Sequence[str]
    balance: int


def claim(rank: int, facts: dict[str, Any], sends: Sequence[str], expects: Sequence[str]) -> Claim:
    text = json.dumps(facts, default=str, sort_keys=True)
    common = hashlib.blake2b(text.encode(), digest_size=6)

    def weigh(src: int, dst: int, message: str) -> int:
        digest = common.copy()
        digest.update(f"{src} {dst} {message}".encode())
        return int.from_bytes(digest.digest(), "little")

    balance = sum(weigh(rank, peer, message) for peer, message in enumerate(sends))
    balance -= sum(weigh(peer, rank, message) for peer, message in enumerate(expects))
    return Claim(rank, text, sends, expects, balance)


def explain(store: dist.Store, occasion: int, mine: Claim) -> MismatchError:
    """Compares all ranks' claims, which travel by the store because the group's state is in doubt."""
    keys = [f"mxcomm/mismatch/{occasion}/{rank}" for rank in range(len(mine.sends))]
    try:
        store.set(keys[mine.rank], json.dumps(dataclasses.asdict(mine)))
        store.wait(keys, _PATIENCE)
        claims = [Claim(**json.loads(store.get(key))) for key in keys]
    except RuntimeError:  # A peer, or the store with it, has gone.
        claims = []
    return MismatchError(f"mxcomm: ranks disagree: {_difference(claims) or _summary(mine)}")


def _difference(claims: list[Claim]) -> str | None:
    for other in claims[1:]:
        if other.facts != claims[0].facts:
            a, b = json.loads(claims[0].facts), json.loads(other.facts)
            return "; ".join(
                f"{key} is {a.get(key)} on rank 0 and {b.get(key)} on rank {other.rank}"
                for key in sorted(a.keys() | b.keys())
                if a.get(key) != b.get(key)
            )
    for src in claims:
        for dst in claims:
            sent, expected = src.sends[dst.rank], dst.expects[src.rank]
            if sent != expected:
                return f"rank {src.rank} sends {sent} to rank {dst.rank}, which expects {expected}"
    return None


def _summary(mine: Claim) -> str:
    return f"rank {mine.rank} has {mine.facts}, sends {list(mine.sends)} and expects {list(mine.expects)}"
