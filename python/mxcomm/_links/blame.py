"""Finds the rank at fault, when the peer that failed us may only have been waiting for another."""

import contextlib
import threading
import time

import torch.distributed as dist

# Ranks that wait for each other fail at about the same time, since each one's failure closes its connections.
_GRACE = 1.0


def trace(store: dist.Store | None, rank: int, peer: int) -> int:
    """Tells the others whom this rank waited for, and follows their word to a rank that says nothing."""
    chain = [rank, peer]

    def follow(store: dist.Store) -> None:
        with contextlib.suppress(RuntimeError):  # The store may have gone with the rank.
            store.set(f"mxcomm/waited/{rank}", str(peer))
            deadline = time.monotonic() + _GRACE
            while time.monotonic() < deadline:
                if not store.check([key := f"mxcomm/waited/{chain[-1]}"]):
                    time.sleep(0.02)
                elif (awaited := int(store.get(key))) not in chain:
                    chain.append(awaited)
                    deadline = time.monotonic() + _GRACE
                else:
                    if awaited == rank and len(chain) == 2:
                        chain.append(rank)  # The peer gave up on us before we came.
                    return

    if store is not None:
        # A store on a stopped rank answers nothing.
        thread = threading.Thread(target=follow, args=[store], name="mxcomm blame", daemon=True)
        thread.start()
        thread.join(4 * _GRACE)
    return chain[-1]
