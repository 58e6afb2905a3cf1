"""Names a checkpoint by what its files hold, since its name says nothing of edits or retraining.

Stored blocks are found by this digest, so a change to what it reads makes them miss.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvflash.core.units import MIB

logger = logging.getLogger("kvflash")

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_SETTINGS = (".json", ".py")
# Copies of a checkpoint often differ in these, which have no bearing on the KV of given tokens.
_UNRELATED = re.compile(
    r"\..*|(tokenizer|vocab|special_tokens|added_tokens|chat_template|generation_config).*\.json"
    r"|trainer_state\.json|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.(bin|pth?)"
)
_LEAST_CACHED_BYTES = 64 * MIB
_TIMESTAMP_STEP_S = 2.0  # That of the coarsest file system.
_THREADS = 16


def identify(model: str, revision: str | None = None, cache: str | None = None) -> list[str]:
    """What tells `model` from others: a file, a folder, or a name in the Hugging Face `cache`.

    That is a digest of its files, and its name too if its weights are not among them. It uses no
    network. If reading fails, the result matches no other.
    """
    try:
        path = Path(model) if os.path.exists(model) else _snapshot(model, revision, cache)
        files = _list_files(path) if path else {}
        with ThreadPoolExecutor(_THREADS, "kvflash-hash") as pool:
            digests = dict(zip(files, pool.map(_digest, files.values()), strict=True))
    except OSError as error:
        logger.warning("kvflash: cannot read %s, so no other run's KV is used: %s", model, error)
        return [uuid.uuid4().hex]
    digest = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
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
    commit = ref.read_text().strip() if os.path.isfile(ref) else ref.name
    folder = repository / "snapshots" / commit
    return folder if os.path.isdir(folder) else None


def _list_files(path: Path) -> dict[str, Path]:
    if path.is_file():  # Its name is no part of it, but GGUF's further parts lie beside it.
        first = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", path.name)
        parts = first and (p for p in path.parent.iterdir() if p.name.startswith(f"{first[1]}-"))
        return {str(number): part for number, part in enumerate(sorted(parts or [path]))}
    names = {
        name
        for name in os.listdir(path)
        if name.endswith(_WEIGHTS + _SETTINGS) and not _UNRELATED.fullmatch(name)
    }
    for index in path.glob("*.index.json"):  # It may name files in other folders.
        with contextlib.suppress(ValueError, LookupError):  # The engine did not load from it.
            names.update(json.loads(index.read_bytes())["weight_map"].values())
    files = {name: path / name for name in names}
    return {name: file for name, file in files.items() if file.is_file()}


def _digest(path: Path) -> str:
    """The SHA-256 of the whole file, which for a large one is usually known already."""
    file, status = path.resolve(), path.stat()
    if status.st_size < _LEAST_CACHED_BYTES:
        return _hash(file)
    # The Hugging Face cache names a large file by its SHA-256, and links to it once it is whole.
    is_blob = path.is_symlink() and re.search(r"/blobs/[0-9a-f]{64}$", str(file))
    if is_blob and status.st_mtime_ns < path.lstat().st_mtime_ns:
        return file.name
    if time.time() - status.st_ctime < _TIMESTAMP_STEP_S:  # A further edit might not show.
        return _hash(file)
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    folder = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvflash/sha256")
    digest = None
    with contextlib.suppress(OSError):  # A home that is read-only costs only time.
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
