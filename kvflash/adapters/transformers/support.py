"""Decides which models and calls have a cache that can be restored exactly.

A block's KV must follow from the tokens up to its end and from nothing else, and the cache must be
the model's only state. Where that is not certain, the call goes to transformers unchanged.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from transformers import DynamicCache, DynamicLayer
from transformers.generation.configuration_utils import GenerationMode

from kvflash.adapters.transformers.fingerprint import Snapshot
from kvflash.adapters.transformers.layout import planes_of
from kvflash.adapters.transformers.prefill import CACHE_NAME, forward_arguments, new_cache, prefill
from kvflash.paged.layout import Layout, Plane
from kvflash.paged.pool import as_tokens

# Arguments of `generate` that are checked here, or that act only on logits and chosen tokens.
_HARMLESS_ARGUMENTS = {
    "inputs",
    "input_ids",
    "attention_mask",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "streamer",
    "tokenizer",
}
_UNCACHED_OPTIONS = (
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "token_healing",
)
_PROBE_TOKENS = 5


class Unsupported(Exception):
    """The call must run without the store. The message says why."""


def check_call(model: Any, token_ids: Any, kwargs: dict[str, Any]) -> Any:
    """The generation config that the call resolves to.

    Raises `Unsupported`, or `ValueError` for a prompt that is empty or longer than the context.
    """
    options = {name: value for name, value in kwargs.items() if name not in _HARMLESS_ARGUMENTS}
    config, rest = model._prepare_generation_config(**options)
    for name in _UNCACHED_OPTIONS:
        if getattr(config, name):
            raise Unsupported(f"{name} is set")
    for name, value in rest.items():
        if value is not None and value is not False:
            raise Unsupported(f"{name} was passed")
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise Unsupported(f"it uses {mode.value.replace('_', ' ')}")
    if not config.use_cache:
        raise Unsupported("use_cache is off")
    if not isinstance(token_ids, torch.Tensor) or token_ids.ndim != 2:
        raise Unsupported("the prompt is not a tensor of shape [1, tokens]")
    check_length(model.config, token_ids)
    if len(token_ids) > 1 or config.num_return_sequences > 1:
        raise Unsupported("it generates a batch of sequences")
    if _is_padded(token_ids, kwargs.get("attention_mask"), config):
        raise Unsupported("the prompt is padded or masked")
    check_autocast(model)
    return config


def check_autocast(model: Any) -> None:
    if torch.is_autocast_enabled(model.device.type):
        raise Unsupported("autocast is on")


def as_prompt(model: Any, inputs: Any) -> torch.Tensor:
    """`[1, tokens]` on the CPU, from tokens or a tokenizer's output. Raises for any other input."""
    if isinstance(inputs, Mapping):
        if "input_ids" not in inputs or set(inputs) - {"input_ids", "attention_mask"}:
            raise ValueError(
                f"inputs must have input_ids, and at most an attention_mask, not {list(inputs)}"
            )
        if (mask := inputs.get("attention_mask")) is not None and not torch.as_tensor(mask).all():
            raise ValueError("the prompt is padded or masked; tokenize it alone, with no padding")
        inputs = inputs["input_ids"]
    token_ids = torch.tensor([as_tokens(inputs)], dtype=torch.int64)
    check_length(model.config, token_ids)
    check_vocabulary(len(model.get_input_embeddings().weight), token_ids)
    return token_ids


def check_vocabulary(size: int, token_ids: torch.Tensor) -> None:
    """On CUDA, a token out of range would end the process."""
    for token in (int(token_ids.min()), int(token_ids.max())):
        if not 0 <= token < size:
            raise ValueError(f"tokens must be from 0 to {size - 1}, not {token}")


def check_length(config: Any, token_ids: torch.Tensor) -> None:
    if not token_ids.numel():
        raise ValueError("the prompt is empty")
    length, context = token_ids.shape[1], getattr(config, "max_position_embeddings", None)
    # Scaled RoPE is meant to reach past the length in the config.
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if context and 0 < context < length and rope == "default":
        raise ValueError(f"the prompt has {length} tokens but the model's context is {context}")


def _is_padded(token_ids: torch.Tensor, mask: torch.Tensor | None, config: Any) -> bool:
    if mask is not None:
        return mask.shape != token_ids.shape or not bool((mask == 1).all())
    # Without a mask, `generate` hides the pad token, unless that also ends a sequence.
    pad, eos = config.pad_token_id, config.eos_token_id
    if pad is None or (eos is not None and bool((torch.as_tensor(eos) == pad).any())):
        return False
    return bool((token_ids == pad).any())


def check_model(model: Any, snapshot: Snapshot) -> None:
    """Raises `Unsupported` for what can be seen without running the model."""
    config = model.config
    if config.is_encoder_decoder:
        raise Unsupported("the model is an encoder-decoder")
    if config.get_text_config(decoder=True) is not config:
        raise Unsupported("the model is multimodal")
    if not model._supports_default_dynamic_cache():
        raise Unsupported("the model keeps recurrent state")
    for adapter in getattr(model, "peft_config", {}).values():
        if (
            adapter.is_prompt_learning
            or adapter.peft_type == "XLORA"
            or getattr(adapter, "alora_invocation_tokens", None)
        ):
            raise Unsupported("the model's PEFT adapter adds to the prompt or depends on all of it")
    if torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks:
        raise Unsupported("a global forward hook is registered, which may change the KV")
    for name, module in snapshot.modules:
        _check_module(name, module)
    for name, tensor in snapshot.tensors.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            raise Unsupported(f"{name} is quantized, sharded or offloaded, and cannot be hashed")


def _check_module(name: str, module: torch.nn.Module) -> None:
    if module.training and not name:
        raise Unsupported("the model is in training mode; call model.eval()")
    if module.training and isinstance(module, torch.nn.Dropout) and module.p:
        raise Unsupported(f"{name} is in training mode; call model.eval()")
    if rope := str(vars(module).get("rope_type", "")):
        for kind in ("dynamic", "longrope"):
            if kind in rope:
                raise Unsupported(f"with {kind} RoPE, a token's KV depends on the prompt's length")
    if type(module).__module__.startswith("torch.ao."):
        raise Unsupported(f"{name} is quantized, and cannot be hashed")
    # A hook that runs after the whole model cannot change the KV, nor can transformers' own hooks.
    after = module._forward_hooks.values() if name else ()
    for hook in (*module._forward_pre_hooks.values(), *after):
        if not str(getattr(hook, "__module__", "")).startswith("transformers."):
            raise Unsupported(f"{name or 'the model'} has a forward hook, which may change the KV")


def probe_layout(model: Any, block_tokens: int) -> Layout:
    """Runs a few tokens to see what the model really caches. Raises `Unsupported`."""
    for layer in new_cache(model).layers:
        if getattr(layer, "is_sliding", False):
            raise Unsupported("the model uses sliding-window attention")
        if type(layer) is not DynamicLayer:
            raise Unsupported(
                f"the model caches more than keys and values ({type(layer).__name__})"
            )
    if not {CACHE_NAME, "attention_mask"} <= forward_arguments(model):
        raise Unsupported("the model's forward takes no cache or no attention mask")

    planes, others = (list(planes_of(_run(model, last))) for last in (1, 2))
    if not planes or any(p is None or p.ndim != 4 or p.shape[2] != _PROBE_TOKENS for p in planes):
        raise Unsupported("the model does not cache one key and one value for each token")
    if not all(map(_same_before_last_token, planes, others)):
        raise Unsupported("the model's attention is not causal")
    device = planes[0].device
    if device.type not in ("cpu", "cuda") or any(plane.device != device for plane in planes):
        raise Unsupported("the model's cache is not on the CPU or on one CUDA device")
    shapes = tuple(Plane(plane.shape[1], plane.shape[3], plane.dtype) for plane in planes)
    return Layout(shapes, block_tokens, device)


def _run(model: Any, last_token: int) -> DynamicCache:
    cache = new_cache(model)
    token_ids = torch.tensor([[*range(3, _PROBE_TOKENS + 2), last_token]])
    try:
        prefill(model, token_ids, cache)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise Unsupported(f"the model does not run on tokens and a cache alone: {error}") from error
    return cache


def _same_before_last_token(plane: torch.Tensor, other: torch.Tensor) -> bool:
    # Not bit for bit: in a mixture of experts, the last token changes how the others are batched.
    tolerance = 1e-4 if plane.dtype.itemsize > 2 else 0.1
    before, after = plane[:, :, :-1].float(), other[:, :, :-1].float()
    return bool(torch.dist(before, after) <= tolerance * torch.linalg.vector_norm(before))
