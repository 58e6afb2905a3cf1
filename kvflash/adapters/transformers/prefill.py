"""Runs a prompt's whole blocks through a model, the way that `generate` would."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvflash.adapters.transformers.prompt import Prompt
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


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return getattr(model, "get_base_model", lambda: model)()


def forward_arguments(model: Any) -> set[str]:
    return set(inspect.signature(unwrapped(model).forward).parameters)


def prefill(model: Any, token_ids: torch.Tensor, cache: DynamicCache) -> None:
    """Extends `cache`, which holds a prefix of `token_ids`, to all of them."""
    if (start := int(cache.get_seq_length())) < token_ids.shape[1]:
        run_prompt(model, Prompt(token_ids), start, token_ids.shape[1], cache)


@torch.no_grad()
def run_prompt(model: Any, prompt: Prompt, start: int, stop: int, cache: DynamicCache) -> None:
    """Extends `cache` from `start` tokens of the prompt to `stop`, in one forward pass."""
    accepted = forward_arguments(model)
    positions = torch.arange(stop)[None] if prompt.positions is None else prompt.positions
    optional = {"position_ids": positions[..., start:stop].to(model.device), "logits_to_keep": 1}
    inputs = {name: value for name, value in optional.items() if name in accepted}
    inputs |= {"use_cache": True, CACHE_NAME: cache}
    token_ids = prompt.token_ids[:, start:stop].to(model.device)
    if images := prompt.image_inputs(start, stop):
        # Only the model knows how much of the token types it wants.
        inputs |= {name: tensor.to(model.device) for name, tensor in images.items()}
        model(**model.prepare_inputs_for_generation(token_ids, is_first_iteration=True, **inputs))
    else:
        model(input_ids=token_ids, **inputs)
