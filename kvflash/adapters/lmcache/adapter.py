"""LMCache's L2 adapter interface: tasks, usage and events."""

import dataclasses
import heapq
import logging
import threading
import time
from collections.abc import Collection, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import KeyEntry, KeyListPage, MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2AdapterListener, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import AdapterUsage, L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj
from lmcache.v1.mp_observability.event import Event, EventType
from lmcache.v1.mp_observability.event_bus import get_event_bus

from kvflash.adapters.backend import Backend, Scope, Settings, Writer
from kvflash.adapters.lmcache.inventory import Inventory
from kvflash.adapters.lmcache.memory import ask_for_huge_pages
from kvflash.adapters.lmcache.names import Layouts, Record
from kvflash.adapters.lmcache.objects import Objects
from kvflash.adapters.lmcache.tasks import Tasks

logger = logging.getLogger("kvflash")

_ANNOUNCE_INTERVAL_S = 0.2
_IDLE_PER_WALK = 10
_KEYS_PER_EVENT = 4096
_FAILED = L2StoreResult(False, 0)


class KVFlashAdapter(L2AdapterInterface):
    """An L2 adapter over a kvflash store. LMCache's plugin factory makes it from `adapter_params`.

    It declares no capacity to its base class, so LMCache leaves eviction to the store.
    """

    def __init__(
        self, params: Mapping[str, Any], l1_memory_desc: L1MemoryDesc | None = None
    ) -> None:
        super().__init__()
        if not params:
            raise ValueError(
                'kvflash: options go in "adapter_params", such as '
                '"adapter_params": {"path": "/mnt/nvme/kv"}'
            )
        settings = Settings.parse(params)
        if l1_memory_desc is not None:
            ask_for_huge_pages(l1_memory_desc)
        self._scope = scope = Scope("lmcache", settings.namespace)
        self._layouts = Layouts()
        self._inventory = Inventory()
        self._on_cluster = settings.cluster is not None
        self._bus = get_event_bus()
        # Events carry the back end's name, so they are dropped until `set_backend_identity`.
        self._event_bus = SimpleNamespace(publish=lambda event: None)
        self._closing = threading.Event()
        self._backend = backend = Backend(settings)
        try:
            self._feed = backend.follow(scope, self._on_change, convert=self._inventory.convert)
        except BaseException:
            backend.close()
            raise
        writer = Writer(backend.store, "lmcache", settings.labels)
        self._objects = Objects(backend, writer, scope, self._layouts, self._feed)
        self._stores: Tasks[L2StoreResult] = Tasks("store", backend.jobs)
        self._loads: Tasks[Bitmap] = Tasks("load", backend.jobs)
        self._lookups: Tasks[Bitmap] = Tasks("lookup", backend.jobs)
        self._bus_is_behind = False
        self._announcer = threading.Thread(
            target=self._announce_late, name="kvflash-announce", daemon=True
        )
        self._announcer.start()

    def get_store_event_fd(self) -> int:
        return self._stores.fd

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fd

    def get_load_event_fd(self) -> int:
        return self._loads.fd

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        async def store() -> L2StoreResult:
            nbytes = await self._objects.save(keys, objects)
            return _FAILED if nbytes is None else L2StoreResult(True, nbytes)

        self._inventory.note_salts(keys)
        return self._stores.submit(store(), _FAILED)

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        async def look_up() -> Bitmap:
            return _bitmap(len(keys), await self._objects.look_up(keys, group_layout_descs))

        self._inventory.note_salts(keys)
        return self._lookups.submit(look_up(), Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        self._objects.locks.unlock(keys)

    def submit_touch(self, keys: list[ObjectKey]) -> None:
        self._inventory.note_salts(keys)
        self._objects.touch(keys)
        if self._feed:
            self._notify_keys_accessed(keys)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        async def load() -> Bitmap:
            loaded = await self._objects.load(keys, objects)
            if loaded and self._feed:
                self._notify_keys_accessed([keys[i] for i in loaded])
            return _bitmap(len(keys), loaded)

        return self._loads.submit(load(), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        self._inventory.note_salts(keys)
        self._objects.delete(keys)

    def register_listener(self, listener: L2AdapterListener) -> None:
        """The listener is first called with the objects that are already stored."""
        if self._feed:
            super().register_listener(listener)
            self._replay([listener], publish=False)

    def set_backend_identity(self, name: str, shared: bool = False) -> None:
        super().set_backend_identity(name, shared)
        self._event_bus = self._bus
        self._bus_is_behind = bool(self._feed and self._inventory.total_bytes and self._bus.enabled)

    # The type is quoted because LMCache 0.5.6, which never calls this, has no memory tags.
    def get_memory_tags(self) -> "api.MemoryTags":
        remote = self._on_cluster or self._shared
        residency = api.MemoryResidency.REMOTE if remote else api.MemoryResidency.LOCAL
        return api.MemoryTags(api.MemorySegment.STORAGE, residency)

    def get_usage(self) -> AdapterUsage:
        stats = self._backend.exporter.stats
        if not self._feed:
            return AdapterUsage(stats.stored_bytes, stats.capacity_bytes)
        by_salt = MappingProxyType(self._inventory.bytes_by_salt())
        return AdapterUsage(self._inventory.total_bytes, stats.capacity_bytes, by_salt)

    def list_l2_keys(
        self, model_name: str | None = None, page_size: int = 500, cursor: str | None = None
    ) -> KeyListPage:
        if not self._feed:
            raise NotImplementedError("a kvflash cluster keeps no list of its objects")
        if page_size <= 0:
            raise ValueError(f"page_size must be positive, not {page_size}")
        try:
            last = bytes.fromhex(cursor or "")
        except ValueError:
            raise ValueError(f"{cursor!r} is not the token of an earlier page") from None
        present: dict[bytes, int] = {}

        def collect(stored: bool, names: list[bytes], sizes: list[int]) -> None:
            present.update(zip(names, sizes if stored else [0] * len(names), strict=True))

        self._feed.replay(collect)
        rest = [(name, size) for name, size in present.items() if size and name > last]
        heapq.heapify(rest)
        page: list[KeyEntry] = []
        while rest and len(page) < page_size:
            last, size = heapq.heappop(rest)
            keys, _ = self._inventory.identify([last], [size])
            if keys and model_name in (None, keys[0].model_name):
                page.append(KeyEntry(keys[0].to_encoded_object_key(), size))
        return KeyListPage(tuple(page), last.hex() if rest else None)

    def report_status(self) -> dict[str, Any]:
        stats = self._backend.exporter.stats
        healthy = not stats.failed_drives and not self._closing.is_set()
        return {"is_healthy": healthy, "type": type(self).__name__, **dataclasses.asdict(stats)}

    def close(self) -> None:
        """Waits for the tasks under way, since they use LMCache's memory."""
        if self._closing.is_set():
            return
        self._closing.set()
        try:
            self._announcer.join()
            self._backend.close()
        finally:
            for tasks in (self._stores, self._lookups, self._loads):
                tasks.close()

    def _on_change(self, stored: bool, names: list[bytes], sizes: list[int]) -> None:
        records = list(map(Record.parse, names))
        self._layouts.learn((each.model, each.group, each.layout) for each in records)
        keys, sizes = self._inventory.count(stored, records, sizes)
        self._announce(stored, keys, sizes, self._listeners, publish=True)

    def _replay(
        self, listeners: list[L2AdapterListener], publish: bool, only: set[bytes] | None = None
    ) -> None:
        """Announces the objects that are present. `only` has digests of salts."""

        def announce(stored: bool, names: list[bytes], sizes: list[int]) -> None:
            keys, sizes = self._inventory.identify(names, sizes, only)
            self._announce(stored, keys, sizes, listeners, publish)

        assert self._feed
        self._feed.replay(announce)

    def _announce_late(self) -> None:
        """Announces the objects that could not be announced when the store told of them."""
        pause_s = _ANNOUNCE_INTERVAL_S
        while self._feed and not self._closing.wait(pause_s):
            began = time.monotonic()
            try:
                # LMCache subscribes its coordinator's reporter after it has made the adapters.
                if self._bus_is_behind and self._bus.has_subscribers(EventType.L2_KEYS_STORED):
                    self._bus_is_behind = False
                    self._replay([], publish=True)
                if revealed := self._inventory.take_revealed():
                    self._replay(self._listeners, publish=True, only=revealed)
            except Exception:
                logger.exception("kvflash: cannot announce the stored objects")
            # A replay walks the whole store, and after a restart each salt asks for one.
            pause_s = max(_ANNOUNCE_INTERVAL_S, _IDLE_PER_WALK * (time.monotonic() - began))

    def _announce(
        self,
        stored: bool,
        keys: list[ObjectKey],
        sizes: list[int],
        listeners: list[L2AdapterListener],
        publish: bool,
    ) -> None:
        """Unlike the base class's notifications, it leaves usage alone, so it may be repeated."""
        if not keys:
            return
        for listener in listeners:
            if stored:
                listener.on_l2_keys_stored(keys, sizes)
            else:
                listener.on_l2_keys_deleted(keys)
        kind = EventType.L2_KEYS_STORED if stored else EventType.L2_KEYS_DELETED
        for start in range(0, len(keys) if publish else 0, _KEYS_PER_EVENT):
            part = slice(start, start + _KEYS_PER_EVENT)
            metadata = {"keys": keys[part], "backend": self._backend_name, "shared": self._shared}
            if stored:
                metadata["sizes"] = sizes[part]
            self._event_bus.publish(Event(event_type=kind, metadata=metadata))
        if not stored and (left := self._in_other_layouts(keys)):
            self._announce(True, list(left), list(left.values()), listeners, publish)

    def _in_other_layouts(self, keys: list[ObjectKey]) -> dict[ObjectKey, int]:
        """LMCache's key has no layout, so it is stored while it has an object in any."""
        positions, candidates = self._layouts.candidates(keys, {})
        if len(candidates) == len(keys):
            return {}
        found = self._backend.store.sizes(self._scope.keys(candidates))
        return {keys[i]: size for i, size in zip(positions, found, strict=True) if size}


def _bitmap(length: int, positions: Collection[int]) -> Bitmap:
    bitmap = Bitmap(length)
    bitmap.batched_set(list(positions))
    return bitmap
