"""SGLang's storage calls on a store: a page of a host pool is a block."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvflash.adapters.backend import Settings, Writer
from kvflash.adapters.sglang.clearing import SCOPE_LABEL, Clearing, scope_label
from kvflash.adapters.sglang.identity import Model, PoolKeys
from kvflash.adapters.sglang.pages import Pages, pages_of
from kvflash.adapters.sglang.prefixes import restorable_lengths
from kvflash.adapters.sglang.ranks import Rank
from kvflash.adapters.versions import warn_if_untested
from kvflash.core.errors import CapacityError, Error
from kvflash.core.stats import PutStatus
from kvflash.core.units import format_size
from kvflash.store.interface import Candidates

logger = logging.getLogger("kvflash")

# SGLang's own options. Only some of its code paths remove them from the configuration.
_SGLANG_KEYS = (
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "hicache_storage_pass_prefix_keys",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "allocator",
    "file_storage_path",
    "tp_lcm_size",
)
_NEEDS_V1 = 'kvflash: add "interface_v1": 1 to --hicache-storage-backend-extra-config'
_KV: str = PoolName.KV.value


class _Pool(NamedTuple):
    pages: Pages
    pool_keys: PoolKeys


class KVFlashStorage(HiCacheStorage):
    """SGLang makes one for each rank, and calls it from its storage threads, which may wait."""

    rank_keyed_mha_drafts = True

    def __init__(
        self, storage_config: HiCacheStorageConfig, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        warn_if_untested("sglang")
        self._config = config = storage_config
        given = config.extra_config or {}
        settings = Settings.parse(given, _SGLANG_KEYS)
        if not given.get("interface_v1"):
            raise ValueError(_NEEDS_V1)
        rank = Rank.of_this_process()
        # Under context parallelism the ranks have different pages.
        self._is_replicated = config.is_rank_replicated and config.attn_cp_size == 1
        # SGLang can let one rank write for all, if they all read its store. On several hosts each
        # writes, and a host's store keeps the first copy.
        one_store = settings.cluster or (settings.shared and rank.local_count == rank.count)
        self.requires_rank_local_backup = not (one_store and self._is_replicated)
        self._on_cluster = settings.cluster is not None
        self._model = Model(config)
        self._pools: dict[str, _Pool] = {}
        self._warned_of_order = False
        self._namespace = settings.namespace
        self._backend = rank.open(rank.share(settings), rank.least_share_bytes(settings))
        self._writer = Writer(self._backend.store, "sglang", settings.labels)
        self._clearing = Clearing(self._backend.store) if settings.shared else None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._register(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._register(host_pool, str(host_pool_name))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        if self._clearing and self._clearing.is_under_way():
            return 0
        return self._backend.store.match(self._pools[_KV].pool_keys.keys(keys))

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        count = self.batch_exists(keys)
        longest, lengths = {_KV: count}, set(range(1, count + 1))
        for transfer in pool_transfers or ():
            sizes = self._backend.store.sizes(
                Candidates(self._pools[transfer.name].pool_keys.keys(keys[:count]))
            )
            own = restorable_lengths(transfer, [size is not None for size in sizes])
            longest[transfer.name] = max(own, default=0)
            lengths.intersection_update(own)
        return PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._read(_KV, keys, host_indices, _prefix(extra_info))

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        if extra_info and extra_info.prefix_keys is None and not self._warned_of_order:
            self._warned_of_order = True
            logger.warning(
                "kvflash: SGLang gives no prefixes, so a prompt's head may be evicted before its "
                'tail; add "hicache_storage_pass_prefix_keys": true to its extra config'
            )
        return self._write(_KV, keys, host_indices, _prefix(extra_info))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            hits = self._read(each.name, each.keys or [], each.host_indices, _prefix(extra_info))
            results.setdefault(each.name, []).extend(hits)
        return results

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            kept = self._write(each.name, each.keys or [], each.host_indices, _prefix(extra_info))
            results.setdefault(each.name, []).extend(kept)
        return results

    def clear(self) -> None:
        """Durably deletes this rank's pages, and every other block if the store is its own."""
        if self._clearing:
            self._clearing.start([pool.pool_keys for pool in self._pools.values()], self._model)
            return
        store = self._backend.store
        if (events := store.watch()) is None:
            raise Error('kvflash: nothing was cleared: on a cluster, change "namespace"')
        with contextlib.closing(events):
            while batch := events.take():
                store.delete(event.key for event in batch if event.stored)
        store.flush()

    def close(self) -> None:
        if self._clearing:
            self._clearing.close()
        self._backend.close()

    def _require_v1(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(_NEEDS_V1)

    # Abstract in SGLang, which calls them only without `interface_v1`.
    get = set = batch_get = batch_set = _require_v1

    def _register(self, pool: Any, name: str) -> None:
        pages, config = pages_of(pool, name), self._config
        largest = self._backend.store.largest_block_bytes
        if pages.nbytes > largest:
            raise CapacityError(
                f"kvflash: a page of SGLang's {name} pool has {format_size(pages.nbytes)}, and "
                f"the largest block that this rank's store takes is {format_size(largest)}; "
                "lower --page-size, or raise capacity"
            )
        tp = [config.tp_rank, config.tp_size]
        facts: dict[str, object] = {"pool": name, "page": pages.facts, "tp": tp}
        narrow = None
        if self._is_replicated and not _differs_by_rank(pool, name):
            # A rank that writes for others must not count a page that only it can find as stored.
            writes_for_itself = self.requires_rank_local_backup or config.tp_size == 1
            narrow = facts if writes_for_itself and not self._on_cluster else None
            facts = {**facts, "tp": None}
        self._pools[name] = _Pool(
            pages, PoolKeys(self._backend, self._namespace, self._model, facts, narrow)
        )

    def _read(
        self, name: str, hashes: Sequence[str], indices: torch.Tensor, prefix: Sequence[str]
    ) -> list[bool]:
        pages, pool_keys = self._pools[name]
        if not _slots_match(name, hashes, indices, pages):
            return [False] * len(hashes)
        targets = pages.targets(indices)
        chain, gaps = pool_keys.keys([*prefix, *hashes]), [None] * len(prefix)
        hits = self._backend.store.get_into(chain, gaps + targets)[len(prefix) :]
        pages.finish_read(indices, targets, hits)
        return hits

    def _write(
        self, name: str, hashes: Sequence[str], indices: torch.Tensor, prefix: Sequence[str]
    ) -> list[bool]:
        pages, pool_keys = self._pools[name]
        if not _slots_match(name, hashes, indices, pages):
            return [False] * len(hashes)
        adoption = pool_keys.adoption()
        chain, own = pool_keys.keys_and_own([*prefix, *hashes], adoption)
        # An adopted page is present already, and its key must never get this model's bytes.
        sources = enumerate(pages.sources(indices), len(prefix))
        blocks = [source if chain[n] == own[n] else None for n, source in sources]
        model, labels = self._model.loaded()[0], {SCOPE_LABEL: scope_label(adoption)}
        put = self._writer.put(chain, blocks, model, start=len(prefix), more_labels=labels)
        statuses = self._backend.jobs.start(put).result()
        return [status is not PutStatus.DROPPED for status in statuses]


def _prefix(extra_info: HiCacheStorageExtraInfo | None) -> Sequence[str]:
    return (extra_info and extra_info.prefix_keys) or ()


def _slots_match(
    name: str, hashes: Sequence[str], indices: torch.Tensor | None, pages: Pages
) -> bool:
    """Whether there is something to move, and a whole page of the pool for each hash."""
    slots = 0 if indices is None else len(indices)
    if hashes and slots != len(hashes) * pages.slots:
        logger.error("kvflash: got %d slots for %d pages of pool %s", slots, len(hashes), name)
        return False
    return bool(hashes)


def _differs_by_rank(pool: Any, name: str) -> bool:
    """The pools that SGLang has every rank write, even where the main KV is the same on all."""
    is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
    return name == PoolName.MAMBA or (is_draft and isinstance(pool, MHATokenToKVPoolHost))
