"""KV bytes per token, from a model's `config.json`. Needs neither torch nor transformers."""

import re
from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvflash.core.units import MIB, format_size
from kvflash.sizing.json_text import parse_json

Config = Mapping[str, Any]

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv")
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_MOST_LAYERS = 10_000
_MOST_CONFIG_BYTES = 16 * MIB

_FULL = {"full_attention", "attention", "hybrid", "indexed_attention", "deepseek_sparse_attention"}
_WINDOWED = {"sliding_attention", "chunked_attention", "hybrid_sliding"}
_RECURRENT = {"linear_attention", "mamba", "conv", "recurrent"}
_NO_STATE = {"mlp", "moe", "cross_attention"}
_RECURRENT_FIELD = re.compile(r"mamba_|ssm_|linear_(attn|conv|key)|state_size$|lru_width$")
_UNMODELLED_FIELDS = ("block_configs", "num_key_value_heads_per_layer", "kv_sharing_modes")


@dataclass(frozen=True)
class KvShape:
    bytes_per_token: int
    formula: str
    notes: tuple[str, ...] = ()
    """What the figure assumes or leaves out."""


def load_config(name: str) -> Config:
    """The config in a JSON file, in a model's folder or under a name on the Hugging Face Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and not name.startswith(("/", ".", "~")) and path.suffix != ".json":
        path = _download(name)
    with path.open("rb") as file:
        data = file.read(_MOST_CONFIG_BYTES + 1)
    if len(data) > _MOST_CONFIG_BYTES:
        raise ValueError(
            f"{path} is too large to be a model's config.json: "
            f"the limit is {format_size(_MOST_CONFIG_BYTES)}"
        )
    try:
        config = parse_json(data)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config: it holds no JSON object")
    return config


def kv_shape(config: Config, dtype: str | None = None) -> KvShape:
    """The KV of one token over all layers and ranks. `ValueError` where it would be a guess."""
    named_dtype = _first(config, "dtype", "torch_dtype")
    while isinstance(nested := _first(config, *_NESTED), dict):
        config = nested
        named_dtype = _first(config, "dtype", "torch_dtype") or named_dtype
    _refuse_unmodelled(config)

    kinds = _layer_kinds(config)
    # These last layers read the KV of earlier ones.
    kinds = kinds[: max(0, len(kinds) - (_count(config, "num_kv_shared_layers") or 0))]
    overrides = _overrides(config)
    layers = Counter(
        _values_per_token(_layer_config(config, overrides, index, kind))
        for index, kind in enumerate(kinds)
        if kind in _FULL | _WINDOWED
    )
    if not layers:
        raise ValueError("no layer keeps KV for each token")

    notes = _caveats(config, kinds)
    if dtype is None and named_dtype is None:
        notes.append("The config names no dtype, so bfloat16 is assumed.")
    dtype = dtype or str(named_dtype or "bfloat16").removeprefix("torch.")
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"the dtype {dtype!r} is none of {', '.join(DTYPE_BYTES)}")
    terms = " + ".join(f"{count} layers x {text}" for (_, text), count in layers.items())
    return KvShape(
        sum(values * count for (values, _), count in layers.items()) * DTYPE_BYTES[dtype],
        f"{terms}, in {dtype}",
        tuple(notes),
    )


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError(
            f"{name} is no file or folder, and a Hub name needs `pip install huggingface_hub`"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        raise ValueError(
            f"cannot find the model {name}: it is no file or folder, and the Hugging Face Hub did "
            "not give it; check the name, the network and, for a gated model, your login"
        ) from error


def _refuse_unmodelled(config: Config) -> None:
    if config.get("is_encoder_decoder") is True:
        raise ValueError("it is an encoder-decoder, which has no prefix cache")
    if "ForMaskedLM" in str(config.get("architectures")):
        raise ValueError("it is an encoder, which has no prefix cache")
    for field in _UNMODELLED_FIELDS:
        if config.get(field):
            raise ValueError(f"its layers differ by {field}, which is not modelled")


def _layer_kinds(config: Config) -> list[str]:
    kinds = _first(config, "layer_types", "layers_block_type")
    if not kinds and (pattern := config.get("hybrid_override_pattern")):
        letters = {"*": "attention", "M": "mamba", "-": "mlp", "E": "moe"}
        kinds = [letters.get(letter, letter) for letter in str(pattern)]
    kinds = kinds or _implied_kinds(config)
    if not isinstance(kinds, list):
        raise ValueError(f"layer_types must be a list, not {kinds!r}")
    if len(kinds) > _MOST_LAYERS:
        raise ValueError(f"{len(kinds)} layers cannot be right")
    if unknown := set(map(str, kinds)) - _FULL - _WINDOWED - _RECURRENT - _NO_STATE:
        raise ValueError(f"layers of type {min(unknown)!r} are not modelled")
    cross = set(_indexes(config, "cross_attention_layers"))
    return ["cross_attention" if index in cross else kind for index, kind in enumerate(kinds)]


def _implied_kinds(config: Config) -> list[str]:
    """For configs that give a rule in place of a list."""
    count = _needed(config, *_LAYERS)
    if count > _MOST_LAYERS:
        raise ValueError(f"{count} layers cannot be right")
    if period := _count(config, "attn_layer_period"):
        attending = set(range(_count(config, "attn_layer_offset") or 0, count, period))
    elif period := _count(config, "full_attention_interval"):
        attending = set(range(period - 1, count, period))
    elif listed := _indexes(config, "attn_layer_indices", "full_attn_idxs"):
        attending = set(listed)
    elif config.get("model_type") == "falcon_h1":
        return ["hybrid"] * count
    elif field := next(filter(_RECURRENT_FIELD.match, sorted(config)), None):
        raise ValueError(f"it has recurrent layers ({field}) and does not say which ones keep KV")
    else:
        attending = set(range(count))
    return ["attention" if index in attending else "recurrent" for index in range(count)]


def _overrides(config: Config) -> dict[int, Config] | None:
    """The fields that single layers have of their own, if the config lists such."""
    if not isinstance(listed := config.get("per_layer_config"), dict):
        return None
    return {
        int(number): fields
        for number, fields in reversed(listed.items())
        if number.isdecimal() and isinstance(fields, dict)
    }


def _layer_config(
    config: Config, overrides: dict[int, Config] | None, index: int, kind: str
) -> Config:
    """The config as one layer sees it."""
    own: Any = {}
    if overrides is not None:
        own = overrides.get(index, {})
    elif kind == "full_attention" and config.get("global_head_dim"):
        heads = config.get("attention_k_eq_v", True) and config.get("num_global_key_value_heads")
        own = {"head_dim": config["global_head_dim"]} | (
            {"num_key_value_heads": heads} if heads else {}
        )
    return ChainMap(own, config)  # type: ignore[arg-type]  # Nothing writes to it.


def _values_per_token(config: Config) -> tuple[int, str]:
    """How many numbers one layer keeps for a token, and that sum in words."""
    if rank := _count(config, "kv_lora_rank"):
        rope = _count(config, "qk_rope_head_dim") or 0
        return rank + rope, f"({rank} latent + {rope} rotary)"
    heads, key_dim = _kv_heads(config), _head_dim(config)
    value_dim = _count(config, "v_head_dim") or key_dim
    return heads * (key_dim + value_dim), f"{heads} KV heads x ({key_dim} K + {value_dim} V)"


def _kv_heads(config: Config) -> int:
    # Falcon's first layout has one KV head, whatever its num_kv_heads says.
    if _flag(config, "multi_query") and not _flag(config, "new_decoder_architecture"):
        return 1
    if _flag(config, "multi_query_attention"):
        return _needed(config, "multi_query_group_num")
    attention = config.get("attn_config")
    if isinstance(attention, dict) and (heads := _count(attention, "kv_n_heads")):
        return heads
    return _needed(config, *(_KV_HEADS if _first(config, *_KV_HEADS) is not None else _HEADS))


def _head_dim(config: Config) -> int:
    if head_dim := _count(config, *_HEAD_DIM):
        return head_dim
    # Gemma's configs leave out a head_dim of 256, which is not the width over the heads.
    if str(config.get("model_type")).startswith("gemma"):
        return 256
    width, heads = _needed(config, *_WIDTH), _needed(config, *_HEADS)
    if width % heads:
        raise ValueError(
            f"there is no head_dim, and {heads} heads do not divide a width of {width}"
        )
    return width // heads


def _caveats(config: Config, kinds: list[str]) -> list[str]:
    notes = []
    windowed = bool(_WINDOWED.intersection(kinds))
    if "attention" in kinds and config.get("use_sliding_window", True):
        windowed |= bool(_first(config, "sliding_window", "attention_chunk_size"))
    if windowed:
        notes.append(
            "Sliding-window layers are counted in full, as resuming at any block needs. An engine "
            "that keeps or reads only the last window needs less."
        )
    if any(kind in _RECURRENT or kind.startswith("hybrid") for kind in kinds):
        notes.append(
            "The state of recurrent layers is not counted. A hit needs a saved state at the point "
            "where it resumes, so real sizes are larger and real hits fewer."
        )
    if config.get("kv_lora_rank"):
        notes.append("Latent attention is counted compressed, and stored once for all ranks.")
    if config.get("index_head_dim"):
        notes.append("The keys of the sparse-attention index are not counted.")
    return notes


def _first(config: Config, *names: str) -> Any:
    return next((config[name] for name in names if config.get(name) is not None), None)


def _count(config: Config, *names: str) -> int | None:
    for name in names:
        if (value := config.get(name)) is not None:
            if not re.fullmatch(r"[0-9]{1,9}(\.0+)?", str(value)):
                raise ValueError(f"{name} must be a whole number, not {value!r}")
            return int(float(value))
    return None


def _needed(config: Config, *names: str) -> int:
    if count := _count(config, *names):
        return count
    raise ValueError(f"{names[0]} is missing or zero")


def _flag(config: Config, name: str) -> bool:
    if config.get(name) not in (None, True, False):
        raise ValueError(f"{name} must be true or false, not {config[name]!r}")
    return bool(config.get(name))


def _indexes(config: Config, *names: str) -> list[int]:
    indexes = _first(config, *names) or []
    if not isinstance(indexes, list) or not all(isinstance(index, int) for index in indexes):
        raise ValueError(f"{' or '.join(names)} must be a list of numbers, not {indexes!r}")
    return indexes
