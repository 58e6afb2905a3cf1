"""One call of `generate` or `warm`: restores and prefills each row, and has the new KV written."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from kvflash.adapters.transformers.cache import CacheContents, RecordingCache, merge
from kvflash.adapters.transformers.chains import PART_BYTES, Chains
from kvflash.adapters.transformers.prefill import CACHE_NAME, run_prompt
from kvflash.adapters.transformers.prompt import Prompt
from kvflash.adapters.transformers.report import Report, summed
from kvflash.adapters.transformers.restore import PrefixReader, StoredPrefix
from kvflash.adapters.transformers.schema import Schema
from kvflash.adapters.transformers.writer import BackgroundWriter, DropWatch, RowState
from kvflash.client.interface import BlockStore, Loaded
from kvflash.core.keys import Namespace, common_prefix_length
from kvflash.core.labels import Labels
from kvflash.core.units import MIB

# A sequential scan holds the state after each token of a forward pass.
_SCAN_BYTES = 256 * MIB


class Call:
    """Use it once, in a `with` block. Without a store, it computes just as on a miss.

    Without `drops`, it only reads from the store.
    """

    def __init__(
        self,
        model: Any,
        store: BlockStore | None,
        drops: DropWatch | None,
        schema: Schema,
        namespaces: list[Namespace],
        prompts: list[Prompt],
        labels: Labels,
        is_unchanged: Callable[[Namespace], bool],
    ) -> None:
        self._is_model_unchanged = partial(is_unchanged, namespaces[0])
        self._model, self._store = model, store
        self._schema = schema
        self._prompts = prompts
        part_bytes = PART_BYTES
        while store is not None and part_bytes > store.largest_block_bytes:
            part_bytes //= 2
        self._chains = [
            Chains(schema, namespaces, part_bytes, prompt.token_ids[0].numpy(), prompt.images)
            for prompt in prompts
        ]
        self._reader = None if store is None else PrefixReader(store, schema, labels)
        self._rows: list[RowState] = []
        self._writer = None
        if store is not None and drops is not None:
            self._writer = BackgroundWriter(store, drops, labels, self._rows)
        self._computed: dict[bytes, StoredPrefix] = {}
        """Prefixes that one row computed and later rows share, by their last key."""
        self._restore_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer.undo_unless(self._is_model_unchanged)

    @property
    def failure(self) -> str | None:
        """Why some of the KV was not stored, if so."""
        return None if self._writer is None else self._writer.failure

    def report(self) -> Report:
        return summed((row.report() for row in self._rows), self._restore_s)

    def needed_keys(self) -> list[bytes]:
        """After `generate`, the keys that a repeat or a next turn of any row would read."""
        return [key for row in self._rows for key in row.needed_keys()]

    def warm_keys(self) -> list[bytes]:
        """The keys of all that `warm` stores."""
        chains = self._chains[0]
        keys = [key for some in (chains.markers, *chains.groups) for key in some]
        for tokens in filter(self._schema.needs_checkpoint, self._warm_stops()):
            keys += [*chains.checkpoint(tokens), chains.shared_marker(tokens)]
        return keys

    def warm(self) -> None:
        """Stores the one prompt, so that it and any longer one hit."""
        assert self._writer is not None
        self._writer.is_all_wanted = True
        stops, chunk = self._warm_stops(), self._model.generation_config.prefill_chunk_size
        contents = self._prefill(0, stops[-1], stops[-1], 0, chunk, dict.fromkeys(stops, True))
        self._rows[0].attach(RecordingCache(self._schema, self._model, contents))
        self._writer.finish()

    def generate(self, config: Any, kwargs: dict[str, Any], width: int, min_tokens: int) -> Any:
        """Prefills all but the last block of each prompt, then runs the model's `generate`.

        `width` is the prompts' length with padding.
        """
        ends = [
            max(p.last_boundary(self._schema.block_tokens), p.images_end) for p in self._prompts
        ]
        # A padded batch has one length, so `generate` runs as many tokens of every row.
        tail = min(len(prompt) - end for prompt, end in zip(self._prompts, ends, strict=True))
        tail = 1 if self._schema.sequential else tail
        prefilled = [
            self._prefill(n, ends[n], len(prompt) - tail, min_tokens, config.prefill_chunk_size, {})
            for n, prompt in enumerate(self._prompts)
        ]
        self._reader, self._computed = None, {}
        repeats = max(config.num_beams or 1, config.num_return_sequences or 1)
        contents = merge(self._schema, prefilled, width - tail, repeats)
        cache = RecordingCache(self._schema, self._model, contents)
        kwargs = kwargs | {CACHE_NAME: cache.stock}
        if contents and not self._schema.groups:
            # A model without attention takes no mask longer than its input. Its state is
            # already past the padding.
            kwargs["attention_mask"] = torch.ones(
                len(prefilled), width, device=self._model.device
            ).long()
        del prefilled, contents
        if config.prefill_chunk_size is not None:
            # Older transformers would prefill the whole prompt again, on top of the cached prefix.
            kwargs["prefill_chunk_size"] = None
        if self._writer is None:
            return self._model.generate(**kwargs)
        for number, row in enumerate(self._rows):
            row.attach(cache, number * repeats, width - row.prompt_tokens)
        hook = _TokenHook(self._writer, config, store_answers=repeats == 1)
        criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), hook])
        with cache:
            output = self._model.generate(**kwargs | {"stopping_criteria": criteria})
        self._writer.finish()
        return output

    def _warm_stops(self) -> list[int]:
        prompt, size = self._prompts[0], self._schema.block_tokens
        stops = {prompt.last_boundary(size), len(prompt) // size * size, prompt.images_end}
        return sorted(filter(prompt.can_split, stops - {0}))

    def _prefill(
        self,
        index: int,
        max_tokens: int,
        end: int,
        min_tokens: int,
        chunk: int | None,
        stops: dict[int, bool],
    ) -> CacheContents | None:
        """Gives a row the KV of its first `end` tokens.

        It reads a stored prefix of `min_tokens` to `max_tokens`, if there is one, and computes the
        rest. A forward pass ends at each position in `stops`, whose value says whether the
        checkpoint there is to be marked as shared.
        """
        prompt, size = self._prompts[index], self._schema.block_tokens
        found = self._restore(index, min_tokens, max_tokens)
        start, row = found.tokens, RowState(self._chains[index], found)
        self._rows.append(row)
        forks = {tokens for tokens in self._forks(index) if tokens > start}
        stops = (
            {prompt.last_boundary(size): False}
            | stops
            | dict.fromkeys({*forks, prompt.images_end}, True)
        )
        if self._schema.states and found.matched_tokens > start:
            stops[found.matched_tokens] = True
        stops = {t: shared for t, shared in stops.items() if t and prompt.can_split(t)}

        with RecordingCache(self._schema, self._model, found.contents) as cache:
            found.contents = None
            if self._writer is not None:
                row.attach(cache)
            if start in stops and start in row.checkpoints:
                row.note_checkpoint(start, shared=stops[start])
            for stop in _pass_ends(self._schema, prompt, start, {*stops, end}, chunk):
                with cache.extending(start, stop):
                    run_prompt(self._model, prompt, start, stop, cache.stock)
                start = stop
                if self._writer is not None:
                    self._writer.note_prefill(row, stop, may_wait=chunk is not None)
                if stop in stops:
                    row.note_checkpoint(stop, shared=stops[stop])
                if stop in forks:
                    key = self._chains[index].main_chain[stop // size - 1]
                    self._computed[key] = StoredPrefix(cache.contents(stop), found.cached_tokens)
            row.attach(None)
            return cache.contents(end) if end else None

    def _restore(self, index: int, min_tokens: int, max_tokens: int) -> StoredPrefix:
        """The longer of the stored prefix and one that an earlier row computed."""
        chains, found = self._chains[index], StoredPrefix()
        keys = chains.main_chain[: max_tokens // self._schema.block_tokens]
        computed = next((self._computed[key] for key in keys[::-1] if key in self._computed), None)
        if self._reader is not None:
            started = time.perf_counter()
            min_tokens = max(min_tokens, computed.tokens + 1 if computed else 0)
            found = self._reader.restore(self._prompts[index], chains, min_tokens, max_tokens)
            self._restore_s += time.perf_counter() - started
        if self._store is not None and found.tokens:
            self._store.note(Loaded(found.tokens))
        if found.contents is None and computed:
            return replace(found, contents=computed.contents, cached_tokens=computed.cached_tokens)
        return found

    def _forks(self, index: int) -> set[int]:
        """The positions at which later rows of the batch fork from this one."""
        prompt, size, forks = self._prompts[index], self._schema.block_tokens, set()
        chain, later = self._chains[index].main_chain, slice(index + 1, None)
        for other, chains in zip(self._prompts[later], self._chains[later], strict=True):
            tokens = size * common_prefix_length(chain, chains.main_chain)
            tokens = min(tokens, prompt.last_boundary(size), other.last_boundary(size))
            while not prompt.can_split(tokens):
                tokens -= size
            forks.add(tokens)
        return forks


def _pass_ends(
    schema: Schema, prompt: Prompt, start: int, stops: set[int], chunk: int | None
) -> list[int]:
    """Where each forward pass ends."""
    splits = []
    for stop in sorted(each for each in stops if each > start):
        step = chunk or stop
        if schema.sequential and start:
            step = min(step, max(_SCAN_BYTES // schema.checkpoint_bytes(0), 1))
        splits += list(filter(prompt.can_split, range(start + step, stop, step)))
        splits.append(start := stop)
    return splits


class _TokenHook(StoppingCriteria):
    """A stopping criterion only so that `generate` calls it after each token."""

    def __init__(self, writer: BackgroundWriter, config: Any, *, store_answers: bool) -> None:
        self._writer = writer
        self._store_answers = store_answers
        self._unfinished = list(writer.rows)
        self._pad = config.pad_token_id
        eos = config.eos_token_id
        self._eos = set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        for row in list(self._unfinished):
            # The newest token has been chosen but not run, so it has no KV yet.
            tokens = input_ids.shape[1] - 1 - row.padding
            if tokens % row.chains.schema.block_tokens:
                continue
            if tokens > row.prompt_tokens:
                token_ids = input_ids[row.batch_index, row.padding :].cpu()
                if self._has_ended(token_ids[row.prompt_tokens :].tolist()):
                    self._unfinished.remove(row)
                    continue
                row.extend(token_ids[:-1].numpy())
            self._writer.note_decoding(row, tokens)
        if not self._store_answers:
            self._unfinished.clear()
        self._writer.advance()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def _has_ended(self, answer: list[int]) -> bool:
        """Whether the row only goes on, as padding, because others do."""
        padded = len(self._writer.rows) > 1 and answer[-2:] == [self._pad] * 2
        return padded or not self._eos.isdisjoint(answer[:-1])
