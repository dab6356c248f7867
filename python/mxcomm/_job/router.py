"""Decides which target a call belongs to, and whether a codec serves it.

All ranks of a call must decide alike. So a decision rests on the options, on the tensor's type, on sizes that
all of them know, and on the code that made the call, which is the same on all ranks of a collective.
"""

import logging
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._compat import frames, fsdp, groups, meshes, tap
from .._compat.frames import Origin
from .._compat.tap import Call
from .._ops import buffers, tapped
from .._policy import settings
from .._policy.exact import Patterns
from .._policy.targets import ALL_TO_ALL, EMBEDDINGS, GRADIENTS, WEIGHTS
from .meter import Meter
from .options import Options
from .report import Reason
from .roll import Roll

_log = logging.getLogger("mxcomm")

# Activations have a hidden dimension. Losses and statistics for each token or channel have none.
_NARROWEST = 16
_ALWAYS_EXACT = {Origin.CHECKPOINT: Reason.CHECKPOINT, Origin.LOSS: Reason.LOSS, Origin.NORM: Reason.NORM}


class Router:
    def __init__(self, options: Options) -> None:
        self.options, self.patterns, self.meter = options, Patterns(options.exact), Meter()
        self.roll: Roll | None = None
        self.notes: list[str] = []
        self.replicated: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        """The groups of DDP models that have no hook of ours."""
        self._alone: weakref.WeakKeyDictionary[dist.ProcessGroup, bool] = weakref.WeakKeyDictionary()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if self.roll is None or self.roll.rank == 0:
                _log.warning("mxcomm: %s", text)

    def switched_off(self, target: str) -> str:
        """Returns the reason why all of a target's traffic is exact, if there is one."""
        if self.options.observe:
            return Reason.OBSERVED
        return Reason.NOT_CHOSEN if self.options.codec(target) == "none" else ""

    def check_ranks(self) -> None:
        if self.roll is not None:
            self.roll.check()

    def serve(self, call: Call) -> dist.Work | None:
        """Takes the calls that no framework has claimed."""
        if call.name not in (*tapped.PATTERNS, "send", "recv"):
            return self.meter.stock(call, "", Reason.CALL)
        if not call.first.is_floating_point():
            return self.meter.stock(call, "", Reason.TYPE)
        if call.name == "all_reduce" and not call.caller and call.group in self.replicated:
            return self.meter.stock(call, GRADIENTS, self.switched_off(GRADIENTS))
        if call.name != "all_to_all" and self._is_small(call):
            return self.meter.stock(call, "", Reason.SMALL)
        target, reason = (
            self._of_message(call) if call.name in ("send", "recv") else self._of_collective(call)
        )
        return self.meter.stock(call, target, reason) if reason else self.carry(call, target)

    def serve_fsdp(self, call: Call, buffer: fsdp.Buffer) -> dist.Work | None:
        if not fsdp.is_own(call):
            if not self.options.observe and not self._is_small(call):
                self.note(f"FSDP's {call.name} is made by {call.caller}, which is used in place of ours")
            return self.meter.stock(call, "", Reason.HOOK)
        gathers = call.name == "all_gather"
        if not buffer.for_pass:
            return self.meter.stock(call, "", Reason.KEPT)
        if buffer.shares is None:
            return self.meter.stock(call, WEIGHTS, Reason.TYPE)
        shares = None
        if self.options.exact or not self.options.observe:
            shares = buffers.shares_of(buffer.shares, lambda shard: self.patterns.match(shard.name), gathers)
        return self.carry(
            call, WEIGHTS if gathers else GRADIENTS, shares, buffer.premultiplier, forward=False
        )

    def carry(
        self,
        call: Call,
        target: str,
        shares: buffers.Shares | None = None,
        premultiplier: float | None = None,
        **options: Any,
    ) -> dist.Work | None:
        """Makes a call of a target, with its codec if nothing stands in the way."""
        codec, scale = self.options.codec(target), tapped.factor(call, premultiplier)
        if reason := self._obstacle(call, target, shares, scale):
            return self.meter.stock(call, target, reason)
        assert scale is not None
        if call.name in tapped.PATTERNS:
            return tapped.collective(
                call, self.meter.name(target, call.name), codec, scale, shares, **options
            )
        if isinstance(call.first, nn.Parameter):
            self.note(f"a parameter was sent on {target}, and rounded like all else there")
        return self.meter.message(call, target, codec)

    def _obstacle(self, call: Call, target: str, shares: buffers.Shares | None, scale: float | None) -> str:
        message = call.name in ("send", "recv")
        if not tapped.is_encodable(call):
            return Reason.TYPE
        if scale is None:
            return Reason.OPERATION
        if call.several or (tap.in_batch() and not message):
            return Reason.SEVERAL
        if call.name != "all_to_all" and self._is_small(call):
            return Reason.SMALL
        if shares is not None and buffers.all_exact(shares):
            return Reason.EXACT
        if reason := self.switched_off(target) or ("" if settings.current().enabled else Reason.NOT_CHOSEN):
            return reason
        if message and self.options.codec(target).startswith("auto"):
            return Reason.AUTO
        self.check_ranks()
        by_default = target in (GRADIENTS, WEIGHTS) and target not in self.options.compress
        return Reason.ONE_DOMAIN if by_default and call.first.is_cuda and self._in_one_domain(call) else ""

    def _is_small(self, call: Call) -> bool:
        return sum(map(Tensor.numel, call.whole)) * call.first.itemsize < self.options.min_bytes

    def _in_one_domain(self, call: Call) -> bool:
        if call.group not in self._alone:
            ranks = groups.global_ranks(call.group)
            self._alone[call.group] = bool(self.roll and self.roll.is_one_domain(ranks, call.first.device))
        return self._alone[call.group]

    def _dimension(self, group: dist.ProcessGroup, unnamed: str = "") -> str:
        """A group can be a dimension of several meshes."""
        known = meshes.names.get(group) or [unnamed]
        return next((name for name in known if name in self.options.compress), known[0])

    def _of_message(self, call: Call) -> tuple[str, str]:
        """The two ends run different code, so little but the group and the size can count."""
        if call.group not in meshes.pipelines:
            return (target := self._dimension(call.group)), "" if target else Reason.UNNAMED
        if frames.is_from_pipeline(call.caller):
            return self._dimension(call.group, "pp"), ""
        return "", Reason.OUTSIDE

    def _of_collective(self, call: Call) -> tuple[str, str]:
        origin = frames.origin()
        if Origin.EMBEDDINGS in origin:  # Compressed exchanges do not come here.
            return EMBEDDINGS, self.switched_off(EMBEDDINGS) or Reason.HOOK
        if Origin.TORCHREC in origin:
            return "", Reason.TORCHREC
        for mark, reason in _ALWAYS_EXACT.items():
            if mark in origin:
                return "", reason
        target = self._dimension(call.group, "tp" if Origin.DTENSOR in origin else "")
        if call.name == "all_to_all" and (Origin.PASS in origin or Origin.DTENSOR not in origin):
            return target if target in self.options.compress else ALL_TO_ALL, ""
        if not target:
            return "", Reason.UNNAMED
        if Origin.PASS not in origin:
            return "", Reason.OUTSIDE
        shape = call.whole[0].shape if len(call.whole) > 1 else call.first.shape
        return (target, "") if len(shape) > 1 and shape[-1] >= _NARROWEST else ("", Reason.NARROW)
