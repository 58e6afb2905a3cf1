"""What SGLang's page hashes leave out. They cover tokens, media, cache salt and LoRA adapter."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from sglang.srt.runtime_context import get_model, get_serving, get_spec

from kvflash.adapters.backend import Scope

_MODEL_FIELDS = (
    "revision",
    "dtype",
    "quantization",
    "modelopt_quant",
    "quantization_param_path",
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "json_model_override_args",
    "training_free_loop",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "decrypted_config_file",
    "modelopt_checkpoint_restore_path",
)
_DRAFT_FIELDS = (
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
    "speculative_draft_kv_cache_dtype",
)
_REMEMBERED_KEYS = 1 << 15


def describe(owner: object, fields: Iterable[str]) -> dict[str, str]:
    """Those of the fields that `owner` has and that are set."""
    values = {field: getattr(owner, field, None) for field in fields}
    return {field: str(value) for field, value in values.items() if value is not None}


def describe_server(config: Any) -> dict[str, object]:
    """Call it on the scheduler's thread, which swaps some of these while a draft model runs."""
    return {
        "served": config.model_name,  # SGLang appends the resolved KV dtype and page format.
        "model": describe(get_model(), _MODEL_FIELDS),
        "random_weights": get_model().load_format == "dummy",
        "draft": describe(get_spec(), _DRAFT_FIELDS),
        "pp": [config.pp_rank, config.pp_size],
        "pp_layers": os.environ.get("SGLANG_PP_LAYER_PARTITION") if config.pp_size > 1 else None,
        "cp": [config.attn_cp_rank, config.attn_cp_size],
    }


class Keyer:
    """Gives the store's keys for the page hashes of one pool. Any thread may call."""

    def __init__(self, namespace: str, facts: Mapping[str, object]) -> None:
        @functools.lru_cache(1)
        def scope(weights: tuple[str, str]) -> Scope:
            return Scope("sglang", namespace, weights=weights, **facts)

        # Each batch of a long prompt brings the whole prefix again.
        @functools.lru_cache(_REMEMBERED_KEYS)
        def key(weights: tuple[str, str], page_hash: str) -> bytes:
            return scope(weights).key(page_hash.encode())

        self._key = key

    def keys(self, page_hashes: Iterable[str]) -> list[bytes]:
        # Read each time, since a running server can load other weights.
        weights = (get_model().model_path, get_serving().weight_version)
        return [self._key(weights, page_hash) for page_hash in page_hashes]
