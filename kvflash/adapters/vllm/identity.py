"""Describes the model that an engine runs. vLLM gives a tier only its name."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_offload.config import OffloadingConfig

from kvflash.adapters.backend import weights

logger = logging.getLogger("kvflash")

_FIELDS = {
    "model_config": (
        "dtype",
        "quantization_config",
        "code_revision",
        "model_impl",
        "model_class_overrides",
        "disable_sliding_window",
    ),
    "load_config": ("load_format", "model_loader_extra_config"),
    "cache_config": (
        "kv_cache_dtype_skip_layers",
        "mamba_cache_dtype",
        "mamba_ssm_cache_dtype",
        "kv_sharing_fast_prefill",
    ),
    "attention_config": ("backend", "backend_per_kind", "indexer_kv_dtype", "use_non_causal"),
    "speculative_config": ("method",),
}
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
# Where a configuration came from does not change what it computes.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")


def find_engine_config() -> Any | None:
    """Finds the `VllmConfig` on the call stack, since vLLM passes a tier only a part of it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(found := frame.f_locals.get("vllm_config"), VllmConfig):
            return found
    return None


def name_model(config: OffloadingConfig, engine: Any | None) -> str:
    """The name, path or URL that vLLM was started with."""
    return str((engine and engine.model_config.model_weights) or config.model.name)


def describe_model(config: OffloadingConfig, engine: Any | None) -> object:
    """The files and settings that affect the KV of given tokens, as a JSON value."""
    if engine is None:
        logger.warning(
            "kvflash: cannot reach vLLM's configuration, so keys do not cover the revision, "
            'quantization or --hf-overrides; change "namespace" when one of them changes'
        )
        return {"files": weights.identify(config.model.name)}
    facts = {part: _pick(getattr(engine, part), fields) for part, fields in _FIELDS.items()}
    model, load = engine.model_config, engine.load_config
    draft = engine.speculative_config and engine.speculative_config.draft_model_config
    return _plain(
        {
            **facts,
            "target": _describe_checkpoint(model, load),
            "draft": draft and _describe_checkpoint(draft, load),
            "media": _pick(model.multimodal_config, _MEDIA_FIELDS),
            "seed": model.seed if load.load_format == "dummy" else None,
        }
    )


def _describe_checkpoint(model: Any, load: Any) -> dict[str, object]:
    # vLLM pins a branch to a commit, and loads that one even if the cache's branch moves on.
    commit = getattr(model.revision, "resolved", model.revision)
    # For weights in an object store, `model_weights` is their URL and `model` a temporary folder.
    source = model.model_weights or model.model
    return {
        "files": weights.identify(source, commit, load.download_dir, load.load_format),
        "revision": model.revision or "main",
        "quantization": model.quantization,
        "config": model.hf_config.to_dict(),
        # A function's repr differs in each process, and its effect is already in `config`.
        "overrides": None if callable(model.hf_overrides) else model.hf_overrides,
    }


def _pick(owner: object, fields: tuple[str, ...]) -> dict[str, object]:
    return {field: getattr(owner, field, None) for field in fields}


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if k not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if value is None or isinstance(value, int | float) else str(value)
