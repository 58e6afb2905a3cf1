"""The wrapper that puts a store behind a model's `generate`."""

import contextlib
import functools
import inspect
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList

from kvflash.adapters.transformers.identity import Identity
from kvflash.adapters.transformers.prefill import CACHE_NAME, new_cache, prefill, settle_allocator
from kvflash.adapters.transformers.restore import restore
from kvflash.adapters.transformers.support import Unsupported, check_call
from kvflash.adapters.transformers.writer import BackgroundWriter
from kvflash.core.keys import Namespace
from kvflash.paged.codecs import Codec
from kvflash.paged.layout import Layout
from kvflash.paged.stager import check_store
from kvflash.store.interface import BlockStore


class UncachedWarning(UserWarning):
    """A `generate` call did not use the store. Its output is right all the same."""


@dataclass(frozen=True)
class Report:
    """What the store did for one `generate` call."""

    cached_tokens: int = 0
    """Tokens of the prompt that were read back and not computed."""
    cached_bytes: int = 0
    restore_s: float = 0.0
    stored_tokens: int = 0
    """Tokens, of the prompt and the answer, whose KV was new to the store."""
    uncached_reason: str | None = None


class CachedModel:
    """A causal language model whose `generate` reads prefixes from a store and adds to it.

    The model is not altered, and the wrapper forwards its attributes. Making one reads all the
    weights once, to hash them. The store stays the caller's to close; with `None` for a store,
    `generate` computes just as on a miss and keeps nothing. A stored prefix shorter than
    `min_tokens` is recomputed. A `codec` makes stored blocks smaller and lossy. Wrappers that
    differ in `salt` or `codec` share no blocks.
    """

    def __init__(
        self,
        model: Any,
        store: BlockStore | None,
        *,
        block_tokens: int = 32,
        min_tokens: int = 0,
        salt: str = "",
        codec: Codec | str | None = None,
    ) -> None:
        check_store(store)
        if isinstance(min_tokens, bool) or not isinstance(min_tokens, int):
            raise TypeError(f"min_tokens must be an int, not {type(min_tokens).__name__}")
        if min_tokens < 0:
            raise ValueError(f"min_tokens cannot be negative, got {min_tokens}")
        self._model = model
        self._store = store
        self._min_tokens = min_tokens
        self._identity = Identity(model, block_tokens, salt, codec)
        self.report = Report()
        """Of the `generate` call that returned last."""
        settle_allocator()
        # Hash now, so that the first request does not wait for it. `generate` warns of a failure.
        with contextlib.suppress(Unsupported):
            self._identity.current()

    def __getattr__(self, name: str) -> Any:
        model = object.__getattribute__(self, "_model")
        value = getattr(model, name)
        if not inspect.ismethod(value):
            return value

        # `wrapper = wrapper.to("cuda")` must not hand back the bare model, which caches nothing.
        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is model else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "report" or name.startswith("_") or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the model's `generate` does. Any thread may call it.

        Decoding never waits for the store, but the call returns only once the store has been
        offered every full block. A call that cannot be cached exactly is passed on as it is,
        with an `UncachedWarning`.
        """
        token_ids: Any = kwargs.get("input_ids") if inputs is None else inputs
        kwargs.update({} if inputs is None else {"inputs": inputs})
        if args:
            given = inspect.signature(GenerationMixin.generate).bind(None, None, *args).arguments
            kwargs = dict(**dict(list(given.items())[2:]), **kwargs)
        kwargs.setdefault("generation_config", None)
        try:
            namespace, layout = self._identity.current()
            config = check_call(self._model, token_ids, kwargs)
        except Unsupported as unsupported:
            report = Report(uncached_reason=str(unsupported))
        else:
            return self._generate_cached(namespace, layout, token_ids, config, kwargs)
        if self._store is not None:
            message = f"generating without the KV store: {report.uncached_reason}"
            warnings.warn(message, UncachedWarning, stacklevel=2)
        output = self._model.generate(**kwargs)
        self.report = report
        return output

    def _generate_cached(
        self,
        namespace: Namespace,
        layout: Layout,
        token_ids: torch.Tensor,
        config: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        # Rounding depends on where prefill is split, so hits and misses split at the same place:
        # the last block boundary that leaves a token to compute.
        size = layout.block_tokens
        head = token_ids[:, : (token_ids.shape[1] - 1) // size * size]
        cache = kwargs[CACHE_NAME] = new_cache(self._model)
        if config.prefill_chunk_size is not None:
            # Older transformers would prefill the whole prompt again, on top of the cached prefix.
            # `prefill` does the chunking instead, and leaves `generate` at most one block.
            kwargs["prefill_chunk_size"] = None
        if self._store is None:
            prefill(self._model, head, cache, config.prefill_chunk_size)
            output = self._model.generate(**kwargs)
            self.report = Report()
            return output

        started = time.perf_counter()
        blocks = restore(self._store, namespace.keys(head.cpu()), layout, cache, self._min_tokens)
        report = Report(blocks * size, blocks * layout.block_bytes, time.perf_counter() - started)
        prefill(self._model, head, cache, config.prefill_chunk_size)

        writer = BackgroundWriter(self._store, namespace, layout, cache, blocks)
        with contextlib.closing(writer):
            criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), writer])
            output = self._model.generate(**kwargs | {"stopping_criteria": criteria})
            writer.finish()
        self.report = replace(report, stored_tokens=writer.stored_blocks * size)
        if writer.failure:
            message = f"some KV was not stored: {writer.failure}"
            warnings.warn(message, UncachedWarning, stacklevel=3)
        return output
