"""What each process of the recovery benchmark does. Imports torch."""

import contextlib
import operator
import time
from pathlib import Path
from typing import Any

import kvflash

# Before torch: if that is missing, the adapter says how to install it.
from kvflash.adapters.transformers import PagedModel
from kvflash.adapters.transformers.support import Unsupported, probe_layout
from kvflash.bench.document import QUESTION, logbook
from kvflash.bench.isolation import Tick
from kvflash.bench.recovery_report import FirstVisit, ReturnVisit
from kvflash.bench.recovery_scenario import BLOCK_TOKENS, Scenario, drive_read_bytes
from kvflash.bench.serving import first_token, serve
from kvflash.core.units import MIB, whole_pages

# isort: split
import torch

_MIN_TOKENS_A_DAY = 25


def first_visit(scenario: Scenario, path: Path, tick: Tick) -> FirstVisit:
    """Prefills each conversation and times the write of its KV, with no decoding to overlap it."""
    model, prompts, block_bytes = _prepare(scenario)
    blocks = scenario.conversations * scenario.conversation_blocks
    capacity = 64 * MIB + max(blocks * 5 // 4, 8) * whole_pages(block_bytes)
    sink_s = []
    with kvflash.open_sync(path, capacity) as store:
        paged = _paged(model, store, scenario.conversation_blocks * block_bytes)
        for prompt in prompts:
            with paged.open(prompt) as sequence:
                first_token(paged, sequence, prompt)
                started = time.perf_counter()
                paged.pool.flush()
                sink_s.append(time.perf_counter() - started)
            tick()
        stats = store.stats()
    return FirstVisit(sink_s, block_bytes, str(model.device), torch.get_num_threads(), stats)


def return_visit(scenario: Scenario, path: Path | None, ram_bytes: int, tick: Tick) -> ReturnVisit:
    """Serves all the conversations: with no store, from flash, or from a RAM tier, warmed first."""
    model, prompts, block_bytes = _prepare(scenario)
    started = time.perf_counter()
    with kvflash.open_sync(path, ram=ram_bytes) if path else contextlib.nullcontext() as store:
        paged = _paged(model, store, scenario.pool_blocks * block_bytes)
        open_s = time.perf_counter() - started
        if store is not None and ram_bytes:
            for prompt in prompts:
                store.prefetch(paged.pool.namespace.keys(prompt))
        before = _counters(store)
        served = serve(paged, () if store is None else store, prompts, scenario.new_tokens, tick)
        ram_hits, flash_hits, read_bytes, stored_bytes = map(operator.sub, _counters(store), before)
    evicted_blocks = paged.pool.stats().evicted_blocks
    return ReturnVisit(
        served, open_s, ram_hits, flash_hits, read_bytes, stored_bytes, evicted_blocks
    )


def _paged(model: Any, store: kvflash.BlockStore | None, pool_bytes: int) -> PagedModel:
    return PagedModel(model, store, capacity=pool_bytes, block_tokens=BLOCK_TOKENS)


def _counters(store: kvflash.BlockStore | None) -> tuple[int, int, int, int]:
    if store is None:
        return 0, 0, drive_read_bytes(), 0
    stats = store.stats()
    return stats.ram_hits, stats.flash_hits, drive_read_bytes(), stats.read_bytes


def _prepare(scenario: Scenario) -> tuple[Any, list[list[int]], int]:
    """The model, warmed up with no store; the conversations; and the bytes of a block."""
    model, tokenizer = scenario.load()
    context = getattr(model.config, "max_position_embeddings", None)
    if context and scenario.prompt_tokens + scenario.new_tokens - 1 > context:
        raise ValueError(
            f"{scenario.prompt_tokens} prompt tokens and {scenario.new_tokens} new ones do not fit "
            f"the model's context of {context}; lower --prompt-tokens"
        )
    try:
        block_bytes = probe_layout(model, BLOCK_TOKENS).block_bytes
    except Unsupported as unsupported:
        raise ValueError(f"this model's KV cannot be stored: {unsupported}") from None
    prompts = [
        conversation(tokenizer, number, scenario.prompt_tokens)
        for number in range(scenario.conversations)
    ]
    serve(_paged(model, None, 2 * block_bytes), (), [prompts[0][: BLOCK_TOKENS + 8]], 2, lambda: 0)
    return model, prompts, block_bytes


def conversation(tokenizer: Any, number: int, tokens: int) -> list[int]:
    """A logbook and a question. It starts with its number, so it shares no block with another."""
    text = f"Volume {number + 1}. {logbook(tokens // _MIN_TOKENS_A_DAY + 1, seed=number)}"
    history: list[int] = tokenizer.encode(text)
    question: list[int] = tokenizer.encode(f"\n\n{QUESTION}\n\n", add_special_tokens=False)
    if len(history) < tokens:
        raise ValueError("the model's tokenizer gave too few tokens; are its files there?")
    question = question[: tokens - BLOCK_TOKENS]
    return history[: tokens - len(question)] + question
