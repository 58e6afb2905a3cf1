"""Identifies a checkpoint by a hash of its files, since retraining does not change its name.

Stored blocks are found by this digest, so a change to what it reads makes them miss.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvflash.core.units import MIB

# Of the weight formats in a folder, a loader reads only the first that it knows.
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_SUFFIXES_OF_LOAD_FORMAT = {
    "auto": _SUFFIXES,
    "hf": _SUFFIXES,
    "safetensors": (".safetensors",),
    "fastsafetensors": (".safetensors",),
    "instanttensor": (".safetensors",),
    "runai_streamer": (".safetensors",),
    "mistral": (".safetensors",),
    "npcache": (".bin", ".pt"),
    "pt": (".pt",),
}
# These read weights from the model's folder too. Any other loader may take them from anywhere.
_OTHER_LOCAL_FORMATS = ("bitsandbytes", "gguf", "runai_streamer_sharded", "sharded_state")
_SETTINGS = {
    "adapter_config.json",
    "config.json",
    "hf_quant_config.json",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quant_config.json",
    "quant_model_description.json",
    "quantization_config.json",
    "quantize_config.json",
    "torchao_config.json",
    "video_preprocessor_config.json",
}
# Hidden files and a trainer's state, which only have the suffix of weights.
_IGNORED = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.(bin|pth?)")
_MIN_CACHED_BYTES = 64 * MIB
_TIMESTAMP_STEP_S = 2.0  # The coarsest timestamp resolution of a file system.
_THREADS = 16


class UnknownWeightsError(Exception):
    """The files do not show which weights an engine runs. `digest` is of those that were read."""

    def __init__(self, reason: str, digest: str = "") -> None:
        super().__init__(reason)
        self.digest = digest


def identify(
    model: str, revision: str | None = None, cache: str | None = None, load_format: str = "auto"
) -> str:
    """The digest of the files of `model`: a file, a folder, or a name in the Hugging Face `cache`.

    It uses no network. `load_format` is the engine's option. Raises `UnknownWeightsError`.
    """
    try:
        path = Path(model) if os.path.exists(model) else _snapshot(model, revision, cache)
        files = _list_files(path, load_format) if path else {}
        with ThreadPoolExecutor(_THREADS, "kvflash-hash") as pool:
            digests = dict(zip(files, pool.map(_digest, files.values()), strict=True))
    except OSError as error:
        raise UnknownWeightsError(f"{model} cannot be read ({error})") from None
    digest = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    if load_format not in (*_SUFFIXES_OF_LOAD_FORMAT, *_OTHER_LOCAL_FORMATS):
        reason = f"the load format {load_format} may not take the weights from the files of {model}"
        raise UnknownWeightsError(reason, digest)
    if not os.path.isfile(model) and not any(name.endswith(_SUFFIXES) for name in files):
        raise UnknownWeightsError(f"the weights of {model} are not on this host", digest)
    return digest


def stamp(model: str) -> object:
    """A value that changes whenever one of the files does. It reads none of the weights."""
    try:
        path = Path(model) if os.path.exists(model) else _snapshot(model, None, None)
        return path and {name: _stamp(file.stat()) for name, file in _list_files(path, "").items()}
    except OSError:
        return None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "


def _snapshot(model: str, revision: str | None, cache: str | None) -> Path | None:
    from huggingface_hub import constants  # Only the engines' environments must have it.

    # The library's own look-ups need a file's name, or a whole snapshot, which engines do not take.
    repository = Path(cache or constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    ref = repository / "refs" / (revision or "main")
    commit = ref.read_text().strip() if os.path.isfile(ref) else ref.name
    folder = repository / "snapshots" / commit
    return folder if os.path.isdir(folder) else None


def _list_files(path: Path, load_format: str) -> dict[str, Path]:
    if path.is_file():  # The name does not count, but a split GGUF's other parts do.
        first = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", path.name)
        parts = first and (p for p in path.parent.iterdir() if p.name.startswith(f"{first[1]}-"))
        return {str(number): part for number, part in enumerate(sorted(parts or [path]))}
    names = {name for name in os.listdir(path) if not _IGNORED.fullmatch(name)}
    indexes = {name: _read_index(path / name) for name in names if name.endswith(".index.json")}
    present = {name for name in names.union(*indexes.values()) if (path / name).is_file()}
    counted = _pick_weights(present, load_format)
    counted |= {index for index, shards in indexes.items() if shards & counted}
    counted |= {name for name in present if name in _SETTINGS or name.endswith(".py")}
    return {name: path / name for name in counted}


def _read_index(index: Path) -> set[str]:
    """The files that it names, which may be in other folders."""
    try:
        return set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, LookupError):  # Then the engine did not load from it either.
        return set()


def _pick_weights(names: set[str], load_format: str) -> set[str]:
    """Those of the format that the loader reads, or of every format if that is not known."""
    for suffix in _SUFFIXES_OF_LOAD_FORMAT.get(load_format, ()):
        if picked := {name for name in names if name.endswith(suffix)}:
            return picked
    return {name for name in names if name.endswith(_SUFFIXES)}


def _digest(path: Path) -> str:
    """The SHA-256 of the whole file, from a cache if the file is large."""
    file, status = path.resolve(), path.stat()
    if status.st_size < _MIN_CACHED_BYTES:
        return _hash(file)
    # The Hugging Face cache names a large file by its SHA-256, and links to it once it is whole.
    is_blob = path.is_symlink() and re.search(r"/blobs/[0-9a-f]{64}$", str(file))
    if is_blob and status.st_mtime_ns < path.lstat().st_mtime_ns:
        return file.name
    if time.time() - status.st_ctime < _TIMESTAMP_STEP_S:  # A later edit might keep the timestamps.
        return _hash(file)
    stamp = _stamp(status)
    folder = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvflash/sha256")
    digest = None
    with contextlib.suppress(OSError):  # Without a writable cache, the file is hashed anew.
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / hashlib.sha256(bytes(file)).hexdigest(), "a+b") as entry:
            fcntl.flock(entry, fcntl.LOCK_EX)  # So that one rank reads the file for all.
            entry.seek(0)
            if known := re.fullmatch(stamp.encode() + b"([0-9a-f]{64})", entry.read()):
                return known[1].decode()
            digest = _hash(file)
            entry.truncate(0)
            entry.write((stamp + digest).encode())
    return digest or _hash(file)


def _hash(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
