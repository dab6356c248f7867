"""Connects the adapter for DeepSpeed to the router."""

from .router import Router


def watch(router: Router) -> None:
    pass
