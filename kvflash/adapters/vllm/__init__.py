"""vLLM's offloading connector with kvflash as its tier. It imports vLLM, the store and `backend`.

vLLM calls its unit of offloading a chunk, and each is one block here. What vLLM calls a chunk's
key is a *name* here, since a key is the store's.

The two classes are imported at first use, so that `defaults` can be imported without vLLM.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kvflash.core.versions import require

if TYPE_CHECKING:
    from kvflash.adapters.vllm.connector import OffloadingConnector
    from kvflash.adapters.vllm.tier import KVFlashTier

__all__ = ["KVFlashTier", "OffloadingConnector"]
_MODULES = {"KVFlashTier": "tier", "OffloadingConnector": "connector"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ImportError as error:
        if (error.name or "").startswith("vllm."):
            require("vllm", [f"an interface that kvflash imports ({error})"])
        raise
