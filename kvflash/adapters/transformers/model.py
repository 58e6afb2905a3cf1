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
from kvflash.adapters.transformers.labels import model_labels
from kvflash.adapters.transformers.prefill import CACHE_NAME, new_cache, prefill, settle_allocator
from kvflash.adapters.transformers.restore import restore
from kvflash.adapters.transformers.support import Unsupported, as_prompt, check_autocast, check_call
from kvflash.adapters.transformers.writer import BackgroundWriter
from kvflash.core.keys import Namespace
from kvflash.core.labels import Labels
from kvflash.core.units import parse_duration
from kvflash.paged.codecs import Codec
from kvflash.paged.layout import Layout
from kvflash.paged.stager import check_store
from kvflash.paged.tenants import with_labels
from kvflash.store.interface import BlockStore


class UncachedWarning(UserWarning):
    """A call did not store all of its KV. The output of `generate` is right all the same."""


@dataclass(frozen=True)
class Report:
    """What the store did for one call of `generate` or `warm`."""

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
    differ in `salt` or `codec` share no blocks. Each block is labelled with its `model`, its
    `engine` and `labels`.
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
        labels: Labels | None = None,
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
        self._labels = model_labels(model, labels)
        self.report = Report()
        """Of the call that returned last."""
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

    def generate(
        self,
        inputs: Any = None,
        *args: Any,
        salt: str | None = None,
        labels: Labels | torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Takes and returns what the model's `generate` does. Any thread may call it.

        Decoding never waits for the store, but the call returns only once the store has been
        offered every full block. A call that cannot be cached exactly is passed on as it is,
        with an `UncachedWarning`. `salt` replaces the wrapper's for this call, and `labels` add to
        the wrapper's.
        """
        if isinstance(labels, torch.Tensor):  # The targets in a training batch are the model's.
            kwargs["labels"], labels = labels, None
        labels = with_labels(self._labels, labels)
        token_ids: Any = kwargs.get("input_ids") if inputs is None else inputs
        kwargs.update({} if inputs is None else {"inputs": inputs})
        if args:
            given = inspect.signature(GenerationMixin.generate).bind(None, None, *args).arguments
            kwargs = dict(**dict(list(given.items())[2:]), **kwargs)
        kwargs.setdefault("generation_config", None)
        try:
            namespace, layout = self._identity.current(salt)
            config = check_call(self._model, token_ids, kwargs)
        except Unsupported as unsupported:
            report = Report(uncached_reason=str(unsupported))
        else:
            return self._generate_cached(namespace, layout, labels, token_ids, config, kwargs)
        if self._store is not None:
            message = f"generating without the KV store: {report.uncached_reason}"
            warnings.warn(message, UncachedWarning, stacklevel=2)
        output = self._model.generate(**kwargs)
        self.report = report
        return output

    def warm(
        self,
        inputs: Any,
        keep_s: float | str | None = None,
        *,
        salt: str | None = None,
        labels: Labels | None = None,
    ) -> Report:
        """Stores the full blocks of one prompt, given as tokens or as a tokenizer's output.

        With `keep_s`, the store keeps them that long. If they could not all be stored, none is
        kept, and an `UncachedWarning` and the report give the reason. Any thread may call it.
        """
        labels = with_labels(self._labels, labels)
        if keep_s is not None:
            keep_s = 0 if keep_s in (0, "0", "0s") else parse_duration(keep_s, "keep_s")
        token_ids = as_prompt(self._model, inputs)
        try:
            namespace, layout = self._identity.current(salt)
            check_autocast(self._model)
        except Unsupported as unsupported:
            report = Report(uncached_reason=str(unsupported))
        else:
            report = self._warm(namespace, layout, labels, token_ids, keep_s)
        self.report = report
        if report.uncached_reason and self._store is not None:
            message = f"the prompt was not warmed: {report.uncached_reason}"
            warnings.warn(message, UncachedWarning, stacklevel=2)
        return report

    def block_keys(self, inputs: Any, *, salt: str | None = None) -> list[bytes]:
        """The keys that `warm` stores this prompt under. `ValueError` if the model has none."""
        try:
            return self._identity.current(salt)[0].keys(as_prompt(self._model, inputs))
        except Unsupported as unsupported:
            raise ValueError(f"this model's KV cannot be stored: {unsupported}") from None

    def _warm(
        self,
        namespace: Namespace,
        layout: Layout,
        labels: Labels,
        token_ids: torch.Tensor,
        keep_s: float | None,
    ) -> Report:
        store, keys, size = self._store, namespace.keys(token_ids), layout.block_tokens
        if store is None or not keys:
            return Report()
        cache, whole = new_cache(self._model), token_ids[:, : len(keys) * size]
        # Until they are kept, other threads' puts must not evict them.
        with store.pin(keys):
            report = _restore(store, keys, layout, cache, min_tokens=0)
            # Split where `generate` does, so that its logits are those of a miss.
            for part in (_head(token_ids, size), whole):
                prefill(self._model, part, cache, self._model.generation_config.prefill_chunk_size)
            first = report.cached_tokens // size
            writer = BackgroundWriter(store, namespace, layout, cache, first, labels)
            with contextlib.closing(writer):
                writer.write(whole)
            # Keeping the head of a prompt that does not fit would leave no room for any other.
            if keep_s == 0 or (keep_s and not writer.failure):
                store.keep(keys, keep_s)
        stored_tokens = writer.stored_blocks * size
        return replace(report, stored_tokens=stored_tokens, uncached_reason=writer.failure)

    def _generate_cached(
        self,
        namespace: Namespace,
        layout: Layout,
        labels: Labels,
        token_ids: torch.Tensor,
        config: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        size = layout.block_tokens
        head = _head(token_ids, size)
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

        report = _restore(self._store, namespace.keys(head.cpu()), layout, cache, self._min_tokens)
        prefill(self._model, head, cache, config.prefill_chunk_size)

        first = report.cached_tokens // size
        writer = BackgroundWriter(self._store, namespace, layout, cache, first, labels)
        with contextlib.closing(writer):
            criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), writer])
            output = self._model.generate(**kwargs | {"stopping_criteria": criteria})
            writer.finish()
        self.report = replace(report, stored_tokens=writer.stored_blocks * size)
        if writer.failure:
            message = f"some KV was not stored: {writer.failure}"
            warnings.warn(message, UncachedWarning, stacklevel=3)
        return output


def _head(token_ids: torch.Tensor, block_tokens: int) -> torch.Tensor:
    """Up to the last block boundary that leaves a token to compute.

    Rounding depends on where prefill is split, so hits and misses both split there.
    """
    return token_ids[:, : (token_ids.shape[1] - 1) // block_tokens * block_tokens]


def _restore(
    store: BlockStore, keys: list[bytes], layout: Layout, cache: Any, min_tokens: int
) -> Report:
    started = time.perf_counter()
    blocks = restore(store, keys, layout, cache, min_tokens)
    elapsed_s = time.perf_counter() - started
    return Report(blocks * layout.block_tokens, blocks * layout.block_bytes, elapsed_s)
