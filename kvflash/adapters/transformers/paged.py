"""The wrapper that lets a decode loop run a model from a page pool."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from kvflash.adapters.transformers.identity import Identity
from kvflash.adapters.transformers.labels import model_labels
from kvflash.adapters.transformers.paged_cache import PagedCache
from kvflash.adapters.transformers.prefill import forward_arguments, settle_allocator
from kvflash.adapters.transformers.support import (
    Unsupported,
    check_autocast,
    check_length,
    check_vocabulary,
)
from kvflash.client.interface import BlockStore
from kvflash.core.labels import Labels
from kvflash.paged.codecs import Codec
from kvflash.paged.layout import Layout
from kvflash.paged.passes import run_in_passes
from kvflash.paged.pool import PagedSequence, PagePool, Policy
from kvflash.paged.spill import ForwardPass, SpillingPool
from kvflash.paged.step import Step

_PROBE = [3, 4, 5, 6, 7]


class PagedModel:
    """A causal language model whose KV lies in a `PagePool` of `capacity` bytes, as `pool`.

    Evicted blocks go to `store`, with the keys and labels that a `CachedModel` would use, or with
    `None` are dropped. Only one thread at a time may use this, or the model inside it. Raises
    `ValueError` for a model that pages cannot serve exactly.

    With `spill`, open sequences may outgrow the pool. Their oldest pages move to `store`, or up to
    `spill_ram` bytes of them to host memory if that does not take them, and each step reads them.

        with paged.open(prompt) as sequence:
            logits = paged.step([sequence], [prompt[sequence.tokens :]])
            logits = paged.step([sequence], logits.argmax(-1, keepdim=True))
    """

    def __init__(
        self,
        model: Any,
        store: BlockStore | None,
        *,
        capacity: int | str,
        policy: Policy = "lru",
        block_tokens: int = 32,
        salt: str = "",
        codec: Codec | str | None = None,
        labels: Labels | None = None,
        spill: bool = False,
        spill_ram: int | str = "4GiB",
    ) -> None:
        if not isinstance(spill, bool):
            raise TypeError(f"spill must be True or False, not {spill!r}")
        self._model, self._store = model, store
        self._identity = Identity(model, block_tokens, salt, codec)
        self._labels = labels = model_labels(model, labels)
        settle_allocator()
        with _unsupported_as_value_error():
            namespace, layout = self._identity.current()
            _probe(model, layout)
        self._keeps_logits = "logits_to_keep" in forward_arguments(model)
        self._vocabulary = len(model.get_input_embeddings().weight)
        make: Callable[..., PagePool] = PagePool
        if spill:
            # Not a method: a cycle would keep a dropped pool's device memory.
            run = functools.partial(_recompute, model, self._keeps_logits)
            make = functools.partial(SpillingPool, spill_ram=spill_ram, run=run)
        self.pool = make(layout, namespace, store, capacity=capacity, policy=policy, labels=labels)
        self.pool.offload_only_while(functools.partial(self._identity.is_unchanged, namespace))

    def open(
        self, token_ids: Any = (), *, salt: str | None = None, labels: Labels | None = None
    ) -> PagedSequence:
        """`pool.open`, after a check that the model is still the one whose KV the pool has."""
        with _unsupported_as_value_error():
            if self._identity.current()[0] != self.pool.namespace:
                raise Unsupported("its weights or settings have changed; make a new PagedModel")
        self._identity.announce(self._store, self._labels)
        return self.pool.open(token_ids, salt=salt, labels=labels)

    @torch.no_grad()
    def step(
        self,
        sequences: Iterable[PagedSequence],
        token_ids: Iterable[Any],
        *,
        all_logits: bool = False,
    ) -> torch.Tensor:
        """Extends each sequence by its own list of tokens, long or short, in one forward pass.

        Gives the logits after each sequence's last token, `[sequence, vocabulary]`, or with
        `all_logits` after every token, end to end. After an error, such as `PoolFullError`, the
        sequences are as they were. Only with `spill` does it wait for the store, or take more
        passes, for more tokens than the pool holds.
        """
        step = Step(sequences, token_ids)
        with _unsupported_as_value_error():
            self._check(step)
            forward = functools.partial(self._forward, all_logits=all_logits)
            if isinstance(self.pool, SpillingPool):
                return run_in_passes(self.pool, step, forward, all_logits)
            return forward(step)

    def _forward(self, step: Step, all_logits: bool) -> torch.Tensor:
        last = torch.tensor(step.ends, device=step.token_ids.device) - 1
        with step:
            if self._keeps_logits and not all_logits:
                return PagedCache(step).run(self._model, logits_to_keep=last)
            logits = PagedCache(step).run(self._model)
            return logits if all_logits else logits[last]

    def _check(self, step: Step) -> None:
        if step.pool is not self.pool:
            raise ValueError("the sequences are of another pool; open them with this PagedModel")
        check_autocast(self._model)
        check_vocabulary(self._vocabulary, step.token_ids)
        # On CUDA, a position out of range would end the process.
        longest = torch.empty(1, int(step.positions.max()) + 1, device="meta")
        check_length(self._model.config, longest)


@contextlib.contextmanager
def _unsupported_as_value_error() -> Iterator[None]:
    try:
        yield
    except Unsupported as unsupported:
        raise ValueError(f"this model cannot run from pages: {unsupported}") from None


@torch.no_grad()
def _recompute(model: Any, keeps_logits: bool, forward_pass: ForwardPass) -> None:
    with _unsupported_as_value_error():
        check_autocast(model)
        PagedCache(forward_pass).run(model, **({"logits_to_keep": 1} if keeps_logits else {}))


@torch.no_grad()
def _probe(model: Any, layout: Layout) -> None:
    """Raises `Unsupported` unless a ragged batch, run from pages, gives the model's own logits."""
    layout = Layout(layout.planes, 2, layout.device)
    pool = PagePool(layout, layout.namespace("probe"), None, capacity=8 * layout.block_bytes)
    own = model(input_ids=torch.tensor([_PROBE], device=layout.device)).logits[0].float()
    expected = torch.cat([own[:2], own[3:]])
    tolerance = 0.01 if layout.planes[0].dtype.itemsize > 2 else 0.1
    runs: list[torch.Tensor] = []
    for reported_tokens in (0, 1 << 20):
        with pool.open() as new, pool.open() as old:
            try:
                with Step([old], [_PROBE[:3]]) as step:
                    PagedCache(step).run(model)
                with Step([new, old], [_PROBE[:2], _PROBE[3:]]) as step:
                    logits = PagedCache(step, reported_tokens).run(model).float()
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
                raise Unsupported(f"it fails on a batch without padding: {error}") from error
        runs.append(logits)
    size = torch.linalg.vector_norm(expected)
    # The runs differ only in the length that the cache reports, so not even in rounding.
    same = torch.dist(runs[0], runs[1]) <= size / 1000
    if not (same and torch.dist(runs[0], expected) <= tolerance * size):
        raise Unsupported("its attention needs more than positions and a causal mask")
