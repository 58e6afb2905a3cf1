"""A HiCache storage back end for SGLang. Only this folder may import SGLang."""

from kvflash.adapters.sglang.storage import KVFlashStorage

__all__ = ["KVFlashStorage"]
