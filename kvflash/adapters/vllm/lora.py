"""Tells LoRA adapters apart by their contents, where vLLM knows only their names and paths.

A worker reads an adapter's files when it is told to, when a request needs one that it lacks, and
again after it has evicted that. So it is known to hold the files' contents only while they have not
changed since a load. Any other adapter gets a random salt, which nothing else hits.
"""

import json
import os
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from kvflash.adapters.backend import Identity, weights


@dataclass(eq=False)
class LoraVersion:
    """One version of a LoRA adapter's files."""

    path: str
    stamp: object
    salt: str
    is_replaced: bool = False
    users: "weakref.WeakSet[Request]" = field(default_factory=weakref.WeakSet)
    loader: Request | None = None
    """A request with `load_inplace`. Until that has run, the workers hold the version before."""

    def is_current(self) -> bool:
        """Whether KV that has been computed with the adapter so far is of this version."""
        return not self.is_replaced and self.stamp == weights.stamp(self.path)

    def is_in_use(self) -> bool:
        return not all(request.is_finished() for request in self.users)


class LoraAdapters:
    """Only the engine's thread may call."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._loaded: dict[int, LoraVersion] = {}
        self._tainted_salts: set[str] = set()
        """Salts under which the engine's own caches may hold KV of another version."""
        self._invalidation_id = ""

    def admit(self, request: Request) -> LoraVersion | None:
        """Salts a new request's hashes with the version that it will run with, and gives that.

        It may read the adapter's files.
        """
        if (lora := request.lora_request) is None:
            return None
        adapter = self._loaded.get(lora.lora_int_id)
        if adapter is None:
            adapter = self._replace(lora, is_known=True)
        elif adapter.path != _locate(lora) or not adapter.is_current():
            # In a batch, vLLM heeds only one request's `load_inplace` for each adapter.
            adapter = self._replace(lora, is_known=lora.load_inplace and not adapter.is_in_use())
            adapter.loader = request if lora.load_inplace else None
        elif adapter.loader and not adapter.loader.num_output_tokens and not lora.load_inplace:
            adapter = self._replace(lora, is_known=False)
        adapter.users.add(request)
        _salt_hashes(request, adapter.salt)
        return adapter

    def add(self, lora: LoRARequest, load: Callable[[], Any]) -> Any:
        """Wraps `add_lora`, which replaces a loaded adapter only with `load_inplace`."""
        if lora.lora_int_id in self._loaded and not lora.load_inplace:
            return load()
        adapter = self._replace(lora, is_known=True)
        adapter.is_replaced = True  # If the load fails, the workers keep what they had.
        loaded = load()
        adapter.is_replaced = False
        return loaded

    def remove(self, lora_id: int, unload: Callable[[], Any]) -> Any:
        unloaded = unload()
        if (adapter := self._loaded.get(lora_id)) and not adapter.is_in_use():
            del self._loaded[lora_id]
        return unloaded

    def invalidate_all(self) -> None:
        """Call it after an unknown call, which may have given the workers any adapter."""
        self._invalidation_id = uuid.uuid4().hex
        for adapter in self._loaded.values():
            adapter.is_replaced = True

    def _replace(self, lora: LoRARequest, is_known: bool) -> LoraVersion:
        if earlier := self._loaded.get(lora.lora_int_id):
            earlier.is_replaced = True
        path = _locate(lora)
        stamp, salt = weights.stamp(path), uuid.uuid4().hex
        if is_known:
            identity = Identity(self._namespace)
            facts = [identity.checkpoint(path), lora.is_3d_lora_weight, self._invalidation_id]
            if (described := json.dumps([*facts, identity.seal()])) not in self._tainted_salts:
                salt = described
        if earlier and earlier.salt != salt and earlier.is_in_use():
            self._tainted_salts.add(earlier.salt)
        adapter = self._loaded[lora.lora_int_id] = LoraVersion(path, stamp, salt)
        return adapter


def _salt_hashes(request: Request, salt: str) -> None:
    """Hashes a new request's blocks again with `salt`, for the GPU's cache and for every tier."""
    own = request.cache_salt
    request.cache_salt = json.dumps([salt, own])
    request.block_hashes.clear()
    request.update_block_hashes()
    # Routers read the salt from events, and know only the client's. It goes into the first hash
    # alone, so it is needed further only if that is still to be made, or may be made again.
    if request.block_hashes and not request.resumable:
        request.cache_salt = own


def _locate(lora: LoRARequest) -> str:
    return os.path.expanduser(str(lora.lora_path))
