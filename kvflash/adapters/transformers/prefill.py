"""Runs a prompt's whole blocks through a model, the way that `generate` would."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvflash.core.units import MIB

CACHE_NAME = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"
"""What the installed transformers calls the cache, in arguments and in outputs."""


def settle_allocator() -> None:
    """Keeps glibc from returning each layer's temporaries to the kernel, only to fault them in.

    Freeing a large chunk raises malloc's mmap and trim thresholds, up to 32 MiB. A full prefill
    does that anyway, but a process whose first request hits would spend most of it on page faults.
    """
    torch.empty(31 * MIB, dtype=torch.uint8, device="cpu")


def new_cache(model: Any) -> DynamicCache:
    return DynamicCache(config=model.config)


def forward_arguments(model: Any) -> set[str]:
    # The wrappers of torch.compile and PEFT hide the signature of the model inside them.
    model = getattr(model, "_orig_mod", model)
    model = getattr(model, "get_base_model", lambda: model)()
    return set(inspect.signature(model.forward).parameters)


@torch.no_grad()
def prefill(
    model: Any, token_ids: torch.Tensor, cache: DynamicCache, chunk_tokens: int | None = None
) -> None:
    """Extends `cache`, which holds a prefix of `token_ids`, to all of them."""
    accepted = forward_arguments(model)
    total = token_ids.shape[1]
    step = chunk_tokens or max(total, 1)
    for start in range(cache.get_seq_length(), total, step):
        chunk = token_ids[:, start : start + step].to(model.device)
        positions = torch.arange(start, start + chunk.shape[1], device=model.device)
        optional = {"position_ids": positions[None], "logits_to_keep": 1}
        model(
            input_ids=chunk,
            use_cache=True,
            **{CACHE_NAME: cache},
            **{name: value for name, value in optional.items() if name in accepted},
        )
