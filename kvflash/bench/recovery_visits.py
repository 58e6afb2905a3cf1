"""What each process of the recovery benchmark does. Imports torch."""

import contextlib
import ctypes
import time
import warnings
from pathlib import Path
from typing import Any

import kvflash

# Before torch: if that is missing, the adapter says how to install it.
from kvflash.adapters.transformers import CachedModel, UncachedWarning
from kvflash.adapters.transformers.support import Unsupported, probe_layout
from kvflash.bench.document import QUESTION, logbook
from kvflash.bench.isolation import Tick
from kvflash.bench.recovery import BLOCK_TOKENS, Scenario, drive_read_bytes
from kvflash.bench.recovery_report import FirstVisit, Return
from kvflash.bench.serving import Clock, generate, serve
from kvflash.core.units import MIB, whole_pages

# isort: split
import torch

_FEWEST_TOKENS_A_DAY = 25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_CHUNK_BYTES = 16 * MIB


def first_visit(scenario: Scenario, path: Path, tick: Tick) -> FirstVisit:
    """Prefills each conversation and sinks it, with no decoding to hide the sinking behind."""
    model, prompts = _prepare(scenario)
    block_bytes = probe_layout(model, BLOCK_TOKENS).block_bytes
    blocks = scenario.conversations * (scenario.prompt_tokens // BLOCK_TOKENS)
    capacity = 64 * MIB + max(blocks * 5 // 4, 8) * whole_pages(block_bytes)
    clock, sink_s = Clock(), []
    with kvflash.open_sync(path, capacity) as store:
        cached = CachedModel(model, store, block_tokens=BLOCK_TOKENS)
        for prompt in prompts:
            generate(cached, prompt, 1, streamer=clock)
            store.flush()
            sink_s.append(time.perf_counter() - clock.last_token_at)
            tick()
        stats = store.stats()
    return FirstVisit(sink_s, block_bytes, str(model.device), torch.get_num_threads(), stats)


def come_back(scenario: Scenario, path: Path | None, ram_bytes: int, tick: Tick) -> Return:
    """Serves all the conversations: with no store, from flash, or from a RAM tier, warmed first."""
    model, prompts = _prepare(scenario)
    started = time.perf_counter()
    with kvflash.open_sync(path, ram=ram_bytes) if path else contextlib.nullcontext() as store:
        cached = CachedModel(model, store, block_tokens=BLOCK_TOKENS)
        open_s = time.perf_counter() - started
        for prompt in prompts if ram_bytes else ():
            generate(cached, prompt, 1)
        if model.device.type == "cpu":
            kv_bytes = scenario.restorable_blocks * probe_layout(model, BLOCK_TOKENS).block_bytes
            _reserve_heap(kv_bytes * 5 // 4)
        before = _counters(store)
        served = serve(model, cached, prompts, scenario.new_tokens, tick)
        counts = [now - then for now, then in zip(_counters(store), before, strict=True)]
    return Return(served, open_s, *counts)


def _reserve_heap(nbytes: int) -> None:
    """Faults in memory for the KV and leaves it with malloc, as a server reserves its own.

    A virtual machine's first touch of a page can cost several times more than reading it from
    flash. That would fall hardest on the RAM mode, whose tier has taken the pages that were warm.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 * _CHUNK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, -1)
        chunks = [
            torch.ones(_CHUNK_BYTES, dtype=torch.uint8) for _ in range(nbytes // _CHUNK_BYTES)
        ]
        chunks.clear()


def _counters(store: kvflash.SyncStore | None) -> tuple[int, int, int]:
    if store is None:
        return 0, 0, drive_read_bytes()
    stats = store.stats()
    return stats.ram_hits, stats.flash_hits, drive_read_bytes()


def _prepare(scenario: Scenario) -> tuple[Any, list[torch.Tensor]]:
    """The model, warmed up on a prompt that touches no store, and the conversations."""
    warnings.simplefilter("error", UncachedWarning)
    model, tokenizer = scenario.load()
    context = getattr(model.config, "max_position_embeddings", None)
    if context and scenario.prompt_tokens + scenario.new_tokens - 1 > context:
        raise ValueError(
            f"{scenario.prompt_tokens} prompt tokens and {scenario.new_tokens} new ones do not fit "
            f"the model's context of {context}; lower --prompt-tokens"
        )
    try:
        probe_layout(model, BLOCK_TOKENS)
    except Unsupported as unsupported:
        raise ValueError(f"this model's KV cannot be stored: {unsupported}") from None
    prompts = [
        torch.tensor([conversation(tokenizer, number, scenario.prompt_tokens)], device=model.device)
        for number in range(scenario.conversations)
    ]
    generate(CachedModel(model, None), prompts[0][:, : BLOCK_TOKENS + 8], 2)
    return model, prompts


def conversation(tokenizer: Any, number: int, tokens: int) -> list[int]:
    """A logbook and a question. It starts with its number, so it shares no block with another."""
    text = f"Volume {number + 1}. {logbook(tokens // _FEWEST_TOKENS_A_DAY + 1, seed=number)}"
    history: list[int] = tokenizer.encode(text)
    question: list[int] = tokenizer.encode(f"\n\n{QUESTION}\n\n", add_special_tokens=False)
    if len(history) < tokens:
        raise ValueError("the model's tokenizer gave too few tokens; are its files there?")
    question = question[: tokens - BLOCK_TOKENS]
    return history[: tokens - len(question)] + question
