"""vLLM's offloading connector with kvflash as its tier. It imports vLLM, the store and `backend`.

vLLM calls its unit of offloading a chunk, and each is one block here. What vLLM calls a chunk's
key is a *name* here, since a key is the store's.

The two classes are imported at first use, so that `defaults` can be imported without vLLM.
"""

from typing import TYPE_CHECKING, Any

from kvflash.core.versions import import_class

if TYPE_CHECKING:
    from kvflash.adapters.vllm.connector import OffloadingConnector
    from kvflash.adapters.vllm.tier import KVFlashTier

__all__ = ["KVFlashTier", "OffloadingConnector"]
_MODULES = {"KVFlashTier": "tier", "OffloadingConnector": "connector"}


def __getattr__(name: str) -> Any:
    return import_class("vllm", __name__, _MODULES, name)
