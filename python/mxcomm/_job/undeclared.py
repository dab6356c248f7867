"""Takes the calls that no adapter has declared. Only those on a target that the user named can be rounded."""

import weakref

import torch
import torch.distributed as dist

from .._compat import frames, meshes, named, pytorch, reasons, tensor_parallel
from .._compat.frames import Origin
from .._compat.request import Request
from .._core import control
from .._core.control import Vote
from .._core.group import member
from .._ops import messages, tapped
from .._policy import names, settings
from .._policy.targets import ALL_TO_ALL, BROADCASTS, EMBEDDINGS, GRADIENTS, WEIGHTS
from . import declared
from .options import Options
from .router import Router

# Activations have a hidden dimension. Losses, counts, and statistics for each token or channel have none.
_NARROWEST = 16
# With these, naming the function that has made a call would give it a codec.
_UNCOVERED = reasons.UNNAMED, reasons.OUTSIDE, reasons.NARROW
_UNCHOSEN = "", reasons.NOT_CHOSEN, reasons.OBSERVED
_ALWAYS_EXACT = {
    Origin.CHECKPOINT: reasons.CHECKPOINT,
    Origin.NORM: reasons.NORM,
    Origin.TORCHREC: reasons.TORCHREC,
}


class Undeclared:
    def __init__(self, router: Router) -> None:
        self._router, self._meter = router, router.meter
        self.replicated: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        """The groups of DDP models that have no hook of ours."""
        self.knows_layers = True
        self._models_seen: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._loaded: set[torch.device] = set()

    @property
    def _options(self) -> Options:
        return self._router.options

    def __call__(self, request: Request) -> dist.Work | None:
        name, first, router = request.name, request.first, self._router
        is_message = name == "send" or name == "recv"
        if is_message and first.is_cuda and first.device not in self._loaded:
            self._loaded.add(first.device)
            if codecs := self._options.codecs_of_sends():
                messages.load_kernels(codecs, first.device)
        if name == "broadcast" and first.is_floating_point() and not router.is_small(request):
            return declared.serve_broadcast(
                router, WEIGHTS if named.current() == WEIGHTS else BROADCASTS, request
            )
        if not is_message and name not in tapped.PATTERNS and name != "broadcast":
            return self._meter.stock(request, "", reasons.CALL)
        if not first.is_floating_point():
            return self._meter.stock(request, "", reasons.TYPE)
        if name == "all_reduce" and not request.caller and request.group in self.replicated:
            return self._meter.stock(request, GRADIENTS, router.switched_off(GRADIENTS))
        if name != "all_to_all" and router.is_small(request):
            return self._meter.stock(request, "", reasons.SMALL)
        return self._message(request) if is_message else self._collective(request)

    def _dimension(self, group: dist.ProcessGroup, unnamed: str = "") -> str:
        """A group can be a dimension of several meshes."""
        known = meshes.names.get(group) or [unnamed]
        return next((name for name in known if name in self._options.compress), known[0])

    def _message(self, request: Request) -> dist.Work | None:
        """The two ends run different code and cannot vote, so little but the group and the size can count."""
        if target := named.current():
            pass
        elif request.group in meshes.claimed:
            return self._meter.stock(request, "", reasons.UNCLAIMED)
        elif request.caller.startswith("torch.distributed.pipelining."):
            target = self._dimension(meshes.pipeline_of(request.group), "pp")
        elif request.group in meshes.pipelines:
            return self._meter.stock(request, "", reasons.OUTSIDE)
        elif not (target := self._dimension(request.group)):
            return self._meter.stock(request, "", reasons.UNNAMED)
        codec = self._options.codec(target)
        if reason := self._router.obstacle(request, target) or _cannot_serve(codec, request):
            return self._meter.stock(request, target, reason)
        if not self._router.attendance.is_known_complete(request.group):
            return self._meter.stock(request, target, reasons.ABSENT)
        if pytorch.is_parameter(request.first):
            raise RuntimeError(
                f"mxcomm would round a parameter for good, since all sends on {target} take {codec}, and the "
                f"other end cannot know better. Move weights on another group, or drop --compress {target}"
            )
        if self._options.trial_steps and self._router.waits_its_turn(request.group, _pair(request), target):
            return self._meter.stock(request, target, self._router.why_left_out())
        return self._meter.message(request, target, codec)

    def _collective(self, request: Request) -> dist.Work | None:
        router, functions = self._router, self._options.functions()
        function = frames.innermost_of(functions) if functions else ""
        if target := named.current() or (function and f"@{function}"):
            shown, reason = target, self._objection_to_named(request)
        elif request.group in meshes.claimed:
            shown, reason = "", reasons.UNCLAIMED
        else:
            target = self._dimension(request.group, meshes.implied.get(request.group, ""))
            if request.name == "all_to_all" and target not in self._options.compress:
                target = ALL_TO_ALL
            shown, reason = self._objection(request, target)
            reason = reason or ("" if self.knows_layers else reasons.UNKNOWN)
        obstacle, codec = router.obstacle(request, target), self._options.codec(target)
        reason = reason or obstacle or _cannot_serve(codec, request)

        def stock(why: str = reason) -> dist.Work | None:
            could_be_named = not shown and why in _UNCOVERED and obstacle in _UNCHOSEN
            return self._meter.stock(request, shown, why, frames.scripts_function() if could_be_named else "")

        # Another rank may be inside a function that the user has named, and needs this one's vote.
        may_differ = functions and obstacle == reasons.NOT_CHOSEN and settings.current().enabled
        if obstacle and not may_differ:
            return stock()
        if (shapes := tapped.layouts(request)) is None:
            return request.stock()
        if not router.is_complete(request.group):
            return stock(reasons.ABSENT)
        compressed = router.turn(request.group, "voted", "" if reason else target)
        if compressed is not None and target not in compressed:
            reason = reason or router.why_left_out()
            if not (functions and compressed):  # No rank can be for it.
                return stock(reason)

        # From here on all ranks vote. Only an all-to-all can be small on some and not on others.
        sizes = (sum(tensor.nbytes for tensor in side) for side in (request.src, request.dst))
        is_small = max(sizes) < max(1, self._options.min_bytes)
        vote = Vote.AGAINST if reason else Vote.NEITHER if is_small else Vote.FOR
        why = reason or (reasons.SMALL if is_small else reasons.OUTVOTED)
        for each in sorted(
            functions
        ):  # Resolving auto or fp8 takes all ranks, also those outside the function.
            if names.by_job(own := self._options.codec(f"@{each}")):
                control.policy(member(request.group), own, request.first.device)
        codec = "none" if obstacle or _cannot_serve(codec, request) else codec
        return tapped.collective(request, shapes, target, codec, vote, (shown, why), lambda: stock(why))

    def _objection_to_named(self, request: Request) -> str:
        """The user has vouched for these calls, but a name can cover more than was meant."""
        if (origin := frames.origin()) is Origin.CHECKPOINT:
            return _ALWAYS_EXACT[origin]
        return reasons.PARAMETER if pytorch.is_parameter(request.first) else ""

    def _objection(self, request: Request, target: str) -> tuple[str, str]:
        """Returns the call's target in the report, and this rank's reason to keep it exact, if any."""
        origin, group = frames.origin(), request.group
        if origin is Origin.EMBEDDINGS:  # Compressed exchanges do not come here.
            left_out = self._router.why_left_out() if self._options.trial_steps else reasons.HOOK
            return EMBEDDINGS, self._router.switched_off(EMBEDDINGS) or left_out
        if origin in _ALWAYS_EXACT:
            return "", _ALWAYS_EXACT[origin]
        if not target:
            return "", reasons.UNNAMED
        if origin is not Origin.PASS:
            return "", reasons.OUTSIDE
        if pytorch.is_parameter(request.first):
            return "", reasons.PARAMETER
        if self._options.exact and group not in self._models_seen and (model := frames.running_model()):
            self._models_seen.add(group)
            tensor_parallel.keep_outputs_exact(model, self._router.patterns.match)
        shape = max(*request.src, *request.dst, key=torch.Tensor.numel).shape
        if request.name == "all_to_all" and 0 in shape:  # This rank has nothing to judge by.
            return target, ""
        if len(shape) < 2 or shape[-1] < _NARROWEST:
            return "", reasons.NARROW
        reason = tensor_parallel.objection(request)
        return "" if reason else target, reason


def _pair(message: Request) -> str:
    """Names the messages that arrive in the order in which they were sent."""
    if message.peer < 0:
        raise RuntimeError(
            "mxcomm: a trial cannot follow a receive from any rank. Name its source, or drop --trial"
        )
    ends = message.group.rank(), message.peer
    return f"{ends if message.name == 'send' else ends[::-1]} {message.tag}"


def _cannot_serve(codec: str, request: Request) -> str:
    """Returns the reason why a codec has no meaning for a call, if there is one."""
    if codec != names.DELTA:
        return reasons.AUTO if names.is_auto(codec) and request.name in ("send", "recv") else ""
    if request.name != "all_gather" or len({part.numel() for part in request.dst}) > 1:
        return reasons.NO_DELTA
    return reasons.CAPTURE if pytorch.is_capturing(request.first) else ""
