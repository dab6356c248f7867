"""Lets pickles load that name modules of earlier releases."""

import importlib
import sys
import types
from typing import Any

# Where each module's names are now, and those that a pickle can hold.
_MOVED = {
    "_agreement": ("_links.agreement", "MismatchError"),
    "_all_to_all": ("_ops.all_to_all", "all_to_all all_to_all_single pooled_all_to_all"),
    "_codec": ("_ops.codec", "encode decode"),
    "_feedback": ("_core.feedback", "ErrorFeedback _Block"),
    "_reduce": ("_ops.reduce", "all_reduce reduce_scatter_tensor all_gather_into_tensor"),
    "_reduce_call": ("_released", "Pact"),
    "_reduce_layout": ("_core.feedback", "Segment"),
    "_settings": ("_policy.settings", "Settings configure"),
    "_stats": ("_observe.stats", "CollectiveStats Stats stats"),
    "_torchrec_codec": ("torchrec._codec", "Codec Context"),
    "_torchrec_fused": ("torchrec._fused", "Fused"),
    "_torchrec_scheme": ("torchrec._scheme", "Scheme Way"),
    "_traffic": ("_observe.traffic", "save_traffic"),
}


class Pact:
    """Was in the DDP hook's state, which now drops it."""


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        module, pickled = _MOVED[self.__name__.removeprefix("mxcomm.")]
        if name not in pickled.split():  # Tools that walk sys.modules must not import TorchRec.
            raise AttributeError(name)
        return getattr(importlib.import_module(f"mxcomm.{module}"), name)


sys.modules.update({f"mxcomm.{old}": _Moved(f"mxcomm.{old}") for old in _MOVED})
