"""The serving loop of the recovery benchmark: first tokens first, then the rest of each answer."""

import time
from collections import deque
from typing import Any

import torch

from kvflash.adapters.transformers import CachedModel
from kvflash.bench.isolation import Tick
from kvflash.bench.recovery_report import Served


class Clock:
    """A streamer that notes when the newest token came."""

    last_token_at = 0.0

    def put(self, tokens: torch.Tensor) -> None:
        self.last_token_at = time.perf_counter()

    def end(self) -> None:
        pass


def generate(model: Any, token_ids: torch.Tensor, new_tokens: int, **options: Any) -> Any:
    """Exactly `new_tokens` greedy tokens. The output has the `sequences` and the `cache`."""
    return model.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        return_dict_in_generate=True,
        **options,
    )


def serve(
    model: Any, cached: CachedModel, prompts: list[torch.Tensor], new_tokens: int, tick: Tick
) -> Served:
    """Answers prompts that all arrive now, one at a time. `cached` wraps `model`.

    Ticks twice for each prompt.
    """
    arrival = time.perf_counter()
    clock, ttft_s, cached_tokens, restore_s = Clock(), [], 0, 0.0
    running: deque[Any] = deque()
    for prompt in prompts:
        running.append(generate(cached, prompt, 1, streamer=clock))
        ttft_s.append(clock.last_token_at - arrival)
        cached_tokens += cached.report.cached_tokens
        restore_s += cached.report.restore_s
        tick()
    answers = []
    while running:
        output = running.popleft()
        if new_tokens > 1:
            output = generate(model, output.sequences, new_tokens - 1, cache=output.cache)
        answers.append(output.sequences[0, -new_tokens:].tolist())
        tick()
    return Served(ttft_s, time.perf_counter() - arrival, answers, cached_tokens, restore_s)
