"""Peer memory on a GPU, as cmd/libmxcomm/peer_gpu.go offers it."""

import array
import sys

import torch

from . import tensors
from .choices import Answer, Choice, asking
from .library import Ask, Handle, check, library
from .plan import Plan, Rounds

_NOBODY = Ask()


class GpuPeers(Handle):
    """The windows of this rank's domain. Its `handle` is 0 if no two ranks of the group share a domain."""

    batch = 1  # It holds much of the GPU's memory.

    def __init__(
        self,
        domains: Choice | None,
        place: tuple[int, int],
        device: torch.device,
        seconds: float,
        answer: Answer | None,
    ) -> None:
        """Takes the rank and the group's size. With no `answer`, a rank receives what it sends."""
        out = array.array("q", bytes(24))
        arguments = domains.handle if domains else 0, *place, *tensors.locate(device), seconds
        if answer is None:
            check(library().mxcomm_gpu_peers(*arguments, _NOBODY, out.buffer_info()[0]))
        else:
            with asking(answer) as ask:
                check(library().mxcomm_gpu_peers(*arguments, ask, out.buffer_info()[0]))
        self.handle, round_bytes, self.whole = out
        self.rounds = Rounds(round_bytes, min_chunk=0, max_chunk=round_bytes, apart=True)

    def run(self, plan: Plan, digest: int, memory: bytes, backend: Answer, seconds: float) -> None:
        """Enqueues a whole call, whose waits may take `seconds`. `backend` serves other domains."""
        run = library().mxcomm_gpu_peers_run
        if self.whole:
            return check(run(self.handle, plan.handle, digest, memory, seconds, _NOBODY))
        with asking(backend) as ask:
            return check(run(self.handle, plan.handle, digest, memory, seconds, ask))

    def greet(self, stream: int) -> None:
        """Enqueues a call that moves nothing, and fails unless all ranks make it."""
        check(library().mxcomm_gpu_peers_greet(self.handle, stream))

    def check(self) -> None:
        """Raises the failure of any call that has run."""
        check(library().mxcomm_gpu_peers_check(self.handle, False))

    def hang_up(self) -> None:
        check(library().mxcomm_gpu_peers_check(self.handle, True))

    def __del__(self) -> None:
        # Freeing waits for the device, which would spoil a capture or hold up the exit.
        if not sys.is_finalizing() and not (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):
            super().__del__()
