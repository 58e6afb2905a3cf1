"""Names a checkpoint by what its files hold, since its name says nothing of edits or retraining.

Stored blocks are found by this digest, so a change to what it reads makes them miss.
"""

import hashlib
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from kvflash.core.units import GIB, KIB, MIB

logger = logging.getLogger("kvflash")

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_SETTINGS = (".json", ".py")
# Copies of a checkpoint often differ in these, which have no bearing on the KV of given tokens.
_UNRELATED = re.compile(
    r"\.|tokenizer|vocab|special_tokens|added_tokens|chat_template|generation_config"
    r"|train|optimizer|scheduler|scaler|rng_state"
)
_WHOLE_BYTES = GIB
_WINDOW_BYTES = 4 * KIB
_STRIDE_BYTES = 4 * MIB
_LARGEST_HEADER_BYTES = 100_000_000  # The safetensors library reads no larger one.
_THREADS = 16


def identify(model: str, revision: str | None = None, cache: str | None = None) -> list[str]:
    """What tells `model` from others: a file, a folder, or a name in the Hugging Face `cache`.

    That is a digest of its files, and its name too if its weights are not among them. It uses no
    network, and raises `OSError` for a file that cannot be read.
    """
    files = _list_files(Path(model) if os.path.exists(model) else _snapshot(model, revision, cache))
    sampled = sum(file.stat().st_size for file in files.values()) > _WHOLE_BYTES
    with ThreadPoolExecutor(_THREADS, "kvflash-hash") as pool:
        digests = pool.map(lambda file: _hash_file(file, sampled), files.values())
        listing = json.dumps(dict(zip(files, digests, strict=True)), sort_keys=True)
    digest = hashlib.sha256(listing.encode()).hexdigest()
    if os.path.isfile(model) or any(name.endswith(_WEIGHTS) for name in files):
        return [digest]
    logger.warning(
        'kvflash: the weights of %s are not on this host; change "namespace" if they change', model
    )
    return [digest, model, revision or ""]


def _snapshot(model: str, revision: str | None, cache: str | None) -> Path | None:
    from huggingface_hub import constants  # The engines have it, and a lone store need not.

    # The library's own look-ups need a file's name, or a whole snapshot, which engines do not take.
    repository = Path(cache or constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    ref = repository / "refs" / (revision or "main")
    folder = repository / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)
    return folder if folder.is_dir() else None


def _list_files(path: Path | None) -> dict[str, Path]:
    if path is None:
        return {}
    if path.is_file():  # Its name is no part of it, but GGUF's further parts lie beside it.
        first = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", path.name)
        parts = first and (p for p in path.parent.iterdir() if p.name.startswith(f"{first[1]}-"))
        return {str(number): part for number, part in enumerate(sorted(parts or [path]))}
    names = {
        name
        for name in os.listdir(path)
        if name.endswith(_WEIGHTS + _SETTINGS) and not _UNRELATED.match(name)
    }
    for index in path.glob("*.index.json"):  # It may name files in other folders.
        names.update(json.loads(index.read_bytes()).get("weight_map", {}).values())
    return {name: path / name for name in names if (path / name).is_file()}


def _hash_file(path: Path, sampled: bool) -> str:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not sampled or size <= _STRIDE_BYTES or path.suffix in _SETTINGS:
            return hashlib.file_digest(file, "sha256").hexdigest()
        if (blob := path.resolve()).parent.name == "blobs" and len(blob.name) == 64:
            return blob.name  # The Hugging Face cache names a large file by its SHA-256.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        # The end of a PyTorch archive has a checksum of each tensor.
        spans = [(0, MIB), (size - MIB, MIB)]
        spans += ((start, _WINDOW_BYTES) for start in range(0, size, _STRIDE_BYTES))
        if path.suffix == ".safetensors":
            spans += _tensor_spans(file)
        digest = hashlib.sha256(size.to_bytes(8, "little"))
        for start, length in sorted(spans):
            digest.update(os.pread(file.fileno(), length, start))
        return digest.hexdigest()


def _tensor_spans(file: BinaryIO) -> list[tuple[int, int]]:
    """The header, and both ends of each tensor, so that no small tensor lies between samples."""
    length = min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER_BYTES)
    try:
        tensors = json.loads(file.read(length))
        tensors.pop("__metadata__", None)
        ends = {8 + length + end for each in tensors.values() for end in each["data_offsets"]}
    except (ValueError, KeyError, TypeError, AttributeError):  # The engine does not load this one.
        return []
    return [(8, length), *((max(0, end - _WINDOW_BYTES), 2 * _WINDOW_BYTES) for end in ends)]
