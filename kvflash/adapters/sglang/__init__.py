"""A HiCache storage back end for SGLang. Only this folder may import SGLang."""

from kvflash.core.versions import require

try:
    from kvflash.adapters.sglang.storage import KVFlashStorage
except ImportError as error:
    if (error.name or "").startswith("sglang."):
        require("sglang", [f"what kvflash imports ({error})"])
    raise

__all__ = ["KVFlashStorage"]
