"""Functions that run in each of vLLM's workers.

They give None on a failure. An exception would leave the other workers' answers in their queues.
"""

import hashlib
import json
import logging
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

logger = logging.getLogger("kvflash")


def attention_backends(worker: Any) -> tuple[str, ...] | None:
    """The classes that lay out and compute the KV, whether a setting or vLLM chose them."""
    try:
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        with set_current_vllm_config(worker.vllm_config):
            found = {
                each.get_attn_backend() for each in layers if hasattr(each, "get_attn_backend")
            }
        return tuple(f"{backend.__module__}.{backend.__qualname__}" for backend in found)
    except Exception:
        logger.exception("kvflash: cannot find the attention back end")
        return None


def fingerprint(worker: Any) -> str | None:
    """A digest of every byte of the weights in the worker's memory, and of the scales of its KV."""
    try:
        models = list(filter(None, (worker.get_model(), worker.get_draft_model())))
        scales = [
            buffer.to("cpu", torch.float32).tolist()
            for model in models
            for name, buffer in model.named_buffers()
            if name.endswith(("k_scale", "v_scale"))
        ]
        digests = [compute_tensor_digests(model) for model in models]
        return hashlib.sha256(json.dumps([digests, scales], sort_keys=True).encode()).hexdigest()
    except Exception:
        logger.exception("kvflash: cannot take a fingerprint of the weights")
        return None
