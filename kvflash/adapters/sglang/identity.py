"""The store's keys for SGLang's page hashes, which cover the prompt but not the model or pool."""

import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sglang.srt.runtime_context import get_context, get_lora, get_model, get_serving, get_spec

from kvflash.adapters.backend import Adoption, Backend, Scope, weights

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
_LOADER_FIELDS = (
    "load_format",
    "model_loader_extra_config",
    "model_impl",
    "context_length",  # It picks LongRoPE's factors.
    "quantize_and_serve",
    "rl_quant_profile",
)
_FILE_FIELDS = (
    "quantization_param_path",
    "decrypted_config_file",
    "modelopt_checkpoint_restore_path",
)
_CACHED_KEYS = 1 << 15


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


class Model:
    """What the server runs. Make it on the scheduler's thread; then any thread may call."""

    def __init__(self, config: Any) -> None:
        self.names = describe_server(config)
        """What the keys of an earlier kvflash cover: the files' names, but not their contents."""
        model, spec = get_model(), get_spec()
        draft = describe(spec, _DRAFT_FIELDS)
        files = {k: weights.identify(path) for k, path in describe(model, _FILE_FIELDS).items()}
        if path := draft.pop("speculative_draft_model_path", None):
            revision = spec.speculative_draft_model_revision
            draft_format = spec.speculative_draft_load_format or model.load_format
            files["draft"] = weights.identify(path, revision, model.download_dir, draft_format)
        # A LoRA id does not cover the files, and a page's hash hides its LoRA, so keys cover all.
        for lora in (get_lora().enable_lora and get_lora().lora_paths) or ():
            files[f"lora {lora.lora_name}"] = weights.identify(lora.lora_path)
        fields = (field for field in _MODEL_FIELDS + _LOADER_FIELDS if field not in _FILE_FIELDS)
        self.facts = {
            **self.names,
            "served": (config.model_name or "").removeprefix(model.model_path),
            "model": describe(model, fields),
            "draft": draft,
            "files": files,
        }
        self._identify = functools.lru_cache(1)(self._read)
        self._lock = threading.Lock()
        self.loaded()

    def loaded(self) -> tuple[str, str, tuple[str, ...]]:
        """The path, version and identity of the current weights, which can change at run time."""
        loads = sum("model_path" in fields for _, fields in get_context().overrides_log())
        path = get_model().model_path
        with self._lock:
            return path, get_serving().weight_version, self._identify(path, loads)

    def _read(self, path: str, loads: int) -> tuple[str, ...]:
        """`loads` makes the files be read again when the same path is loaded again."""
        model = get_model()
        return tuple(weights.identify(path, model.revision, model.download_dir, model.load_format))


class PoolKeys:
    """Gives the store's keys for the page hashes of one pool. Any thread may call."""

    def __init__(
        self,
        backend: Backend,
        namespace: str,
        model: Model,
        pool: Mapping[str, object],
        narrow: Mapping[str, object] | None = None,
    ) -> None:
        """`pool` describes the pages. So did `narrow`, while each rank had keys of its own."""

        @functools.lru_cache(1)
        def adopt(path: str, version: str, identity: tuple[str, ...]) -> Adoption:
            def scope(facts: Mapping[str, object]) -> Scope:
                return Scope(
                    "sglang", namespace, weights=(identity, version), **model.facts, **facts
                )

            earlier = Scope(
                "sglang", namespace, weights=(path, version), **model.names, **(narrow or pool)
            )
            return backend.adopt(scope(pool), earlier, scope(narrow) if narrow else None)

        self._model, self._adopt, self._lock = model, adopt, threading.Lock()
        # Cached, since each batch of a long prompt repeats the whole prefix.
        self._key = functools.lru_cache(_CACHED_KEYS)(Scope.key)
        self.adoption()  # Now, or the order of requests would decide which model adopts.

    def keys(self, page_hashes: Sequence[str]) -> list[bytes]:
        """The key under which each page is stored, or else would be written."""
        return self.keys_and_own(page_hashes, self.adoption())[0]

    def keys_and_own(
        self, page_hashes: Sequence[str], adoption: Adoption
    ) -> tuple[list[bytes], list[bytes]]:
        """The result of `keys`, and this model's own keys. They differ for adopted pages."""
        names = [each.encode() for each in page_hashes]
        own = [self._key(adoption.scope, name) for name in names]
        return adoption.find(names, own), own

    def adoption(self) -> Adoption:
        """That of the current weights. It waits for the store if they have changed."""
        with self._lock:
            return self._adopt(*self._model.loaded())
