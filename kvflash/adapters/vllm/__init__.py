"""A secondary tier for vLLM's offloading connector. It imports vLLM, the store and `backend`.

vLLM calls its unit of offloading a chunk, and each is one block here. What vLLM calls a chunk's
key is a *name* here, since a key is the store's.
"""

from kvflash.adapters.vllm.tier import KVFlashTier

__all__ = ["KVFlashTier"]
