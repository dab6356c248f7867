"""Connects the adapter for Megatron-core to the router."""

from .router import Router


def watch(router: Router) -> None:
    pass
