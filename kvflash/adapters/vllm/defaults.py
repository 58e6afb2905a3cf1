"""The choices that the connector makes for its user. `kvflash vllm` uses it too, without vLLM."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvflash.core.units import GIB, MIB

SHARED_MEMORY = "/dev/shm"
MAX_SHARE_OF_SHARED_MEMORY = 0.75  # vLLM and NCCL keep their queues there too.
_BUFFER_BYTES_PER_WORKER = 16 * GIB
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A larger chunk gives larger reads, a smaller index and less work for the scheduler, but a prompt
# hits only in whole chunks.
_MAX_CHUNK_TOKENS = 256
MAX_CHUNK_BYTES = 32 * MIB


def transfer_config(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The value of `--kv-transfer-config`."""
    return {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": "kvflash.adapters.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": dict(extra),
    }


def buffer_bytes(workers: int = 1, engines: int = 1) -> int:
    """The buffer of one of the `engines` that share this host's or container's memory.

    An engine's scheduler and workers each call it and must agree, so it cannot depend on what is
    free at the moment.
    """
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Without a limit, it is absent or "max".
            memory_bytes = min(memory_bytes, int(Path(limit).read_text()))
    shared_bytes = int(shutil.disk_usage(SHARED_MEMORY).total * MAX_SHARE_OF_SHARED_MEMORY)
    room_bytes = min(memory_bytes // 4, shared_bytes)
    return min(workers * _BUFFER_BYTES_PER_WORKER, room_bytes // engines)


def inflight_loads(max_requests: int) -> int:
    """For `--max-num-inflight-kv-loads`, without which the drive idles while the batch is full.

    Each of these requests holds its pages on the GPU until it runs, so they are few.
    """
    return max(4, max_requests // 8)


def blocks_per_chunk(block_tokens: int, block_bytes: int, max_bytes: int) -> int:
    """The largest power of two that keeps a chunk within its limits, and at least one."""
    fitting = min(_MAX_CHUNK_TOKENS // block_tokens, max_bytes // block_bytes)
    return 1 << max(0, fitting.bit_length() - 1)
