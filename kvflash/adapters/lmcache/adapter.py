"""LMCache's L2 adapter interface: tasks, usage and events."""

import dataclasses
import functools
import heapq
import threading
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import KeyEntry, KeyListPage, MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2AdapterListener, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import AdapterUsage, L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj
from lmcache.v1.mp_observability.event import Event, EventType
from lmcache.v1.mp_observability.event_bus import get_event_bus

from kvflash.adapters.backend import Backend, Settings, result_of
from kvflash.adapters.lmcache.keys import Key, KeyReader, for_lmcache
from kvflash.adapters.lmcache.memory import ask_for_huge_pages
from kvflash.adapters.lmcache.names import Layouts, key_of, make_scope
from kvflash.adapters.lmcache.objects import Objects
from kvflash.adapters.lmcache.pace import GPU_HINT
from kvflash.adapters.lmcache.request import Request, request_of, setting_of
from kvflash.adapters.lmcache.tasks import Tasks
from kvflash.client.interface import Candidates, Loaded

_SUBSCRIBER_POLL_S = 0.2
_KEYS_PER_EVENT = 4096
_FAILED = L2StoreResult(False, 0)

_Announce: TypeAlias = Callable[[bool, list[ObjectKey], list[int]], None]
"""Gets `stored`, keys and sizes. Unlike the base class's notifications, it leaves usage alone."""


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
        self._scope = scope = make_scope(settings.namespace)
        self._read = KeyReader(settings).read
        self._layouts = Layouts()
        self._bus = get_event_bus()
        # Events carry the back end's name, so they are dropped until `set_backend_identity`.
        self._event_bus = SimpleNamespace(publish=lambda event: None)
        self._closing = threading.Event()
        self._backend = backend = Backend(settings)
        try:
            self._feed = backend.follow(scope, self._on_change)
        except BaseException:
            backend.close()
            raise
        l1_bytes = l1_memory_desc.size if l1_memory_desc else None
        self._objects = Objects(backend, scope, self._layouts, self._feed, l1_bytes)
        self._stores: Tasks[L2StoreResult] = Tasks("store", backend.jobs)
        self._loads: Tasks[Bitmap] = Tasks("load", backend.jobs)
        self._lookups: Tasks[Bitmap] = Tasks("lookup", backend.jobs)
        self._publisher: threading.Thread | None = None

    def get_store_event_fd(self) -> int:
        return self._stores.fd

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fd

    def get_load_event_fd(self) -> int:
        return self._loads.fd

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        async def store() -> L2StoreResult:
            nbytes = await self._objects.save(
                self._read(keys), objects, list(map(request_of, keys))
            )
            return _FAILED if nbytes is None else L2StoreResult(True, nbytes)

        return self._stores.submit(store(), _FAILED)

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        async def look_up() -> Bitmap:
            request = request_of(keys[0]) if keys else Request()
            found = await self._objects.look_up(self._read(keys), group_layout_descs, request)
            return _bitmap(len(keys), found)

        return self._lookups.submit(look_up(), Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        self._objects.locks.unlock(self._read(keys))

    def submit_touch(self, keys: list[ObjectKey]) -> None:
        self._objects.touch(own := self._read(keys))
        if self._feed:
            self._notify_keys_accessed(for_lmcache(own))

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        async def load() -> Bitmap:
            hint = setting_of(keys[0], GPU_HINT) if keys else None
            loaded = await self._objects.load(own := self._read(keys), objects, hint)
            if loaded:  # A chunk has an object for each rank and group.
                chunks = len({own[i].digest for i in loaded})
                self._backend.store.note(Loaded(chunks * request_of(keys[0]).chunk_tokens))
            if loaded and self._feed:
                self._notify_keys_accessed(for_lmcache(own[i] for i in loaded))
            return _bitmap(len(keys), loaded)

        return self._loads.submit(load(), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        self._objects.delete(self._read(keys))

    def register_listener(self, listener: L2AdapterListener) -> None:
        """The listener is first called with the objects that are already stored."""
        if self._feed:
            super().register_listener(listener)
            self._replay(functools.partial(_tell_listener, listener))

    def set_backend_identity(self, name: str, shared: bool = False) -> None:
        super().set_backend_identity(name, shared)
        self._event_bus = self._bus
        if self._total_bytes_used and self._bus.enabled and self._publisher is None:
            self._publisher = threading.Thread(
                target=self._publish_existing, name="kvflash-publish", daemon=True
            )
            self._publisher.start()

    # The type is quoted because LMCache 0.5.6, which never calls this, has no memory tags.
    def get_memory_tags(self) -> "api.MemoryTags":
        remote = self._backend.settings.cluster or self._shared
        residency = api.MemoryResidency.REMOTE if remote else api.MemoryResidency.LOCAL
        return api.MemoryTags(api.MemorySegment.STORAGE, residency)

    def get_usage(self) -> AdapterUsage:
        stats = self._backend.exporter.stats
        if not self._feed:
            return AdapterUsage(stats.stored_bytes, stats.capacity_bytes)
        return dataclasses.replace(super().get_usage(), total_capacity_bytes=stats.capacity_bytes)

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
            if model_name in (None, (key := key_of(last)).model):
                page.append(KeyEntry(ObjectKey(*key).to_encoded_object_key(), size))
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
            if self._publisher:
                self._publisher.join()
            self._backend.close()
        finally:
            for tasks in (self._stores, self._lookups, self._loads):
                tasks.close()

    def _on_change(self, stored: bool, records: list[bytes], sizes: list[int]) -> None:
        keys = list(map(key_of, records))
        if stored:
            self._layouts.learn(keys, records)
            self._notify_keys_stored(for_lmcache(keys), sizes)
        else:
            self._notify_keys_deleted(for_lmcache(keys), sizes)
            self._announce_other_layouts(keys, self._tell_everyone)

    def _publish_existing(self) -> None:
        """Publishes an earlier run's objects, once the event bus has a subscriber.

        LMCache subscribes its coordinator's reporter only after it has made the adapters.
        """
        while not self._bus.has_subscribers(EventType.L2_KEYS_STORED):
            if self._closing.wait(_SUBSCRIBER_POLL_S):
                return
        self._replay(self._publish)

    def _replay(self, announce: _Announce) -> None:
        """Announces the stored objects, and the changes meanwhile. `_on_change` counts them."""

        def pass_on(stored: bool, records: list[bytes], sizes: list[int]) -> None:
            announce(stored, for_lmcache(keys := list(map(key_of, records))), sizes)
            if not stored:
                self._announce_other_layouts(keys, announce)

        assert self._feed
        self._feed.replay(pass_on)

    def _tell_everyone(self, stored: bool, keys: list[ObjectKey], sizes: list[int]) -> None:
        for listener in self._listeners:
            _tell_listener(listener, stored, keys, sizes)
        self._publish(stored, keys, sizes)

    def _publish(self, stored: bool, keys: list[ObjectKey], sizes: list[int]) -> None:
        kind = EventType.L2_KEYS_STORED if stored else EventType.L2_KEYS_DELETED
        for start in range(0, len(keys), _KEYS_PER_EVENT):
            part = slice(start, start + _KEYS_PER_EVENT)
            metadata = {"keys": keys[part], "backend": self._backend_name, "shared": self._shared}
            if stored:
                metadata["sizes"] = sizes[part]
            self._event_bus.publish(Event(event_type=kind, metadata=metadata))

    def _announce_other_layouts(self, deleted: list[Key], announce: _Announce) -> None:
        """Announces a deleted key as stored again if it still has an object in another layout."""
        positions, candidates = self._layouts.candidates(deleted, {})

        async def look_for_others() -> None:
            # The lease keeps the object from being evicted before it is announced as stored.
            asked = self._backend.store.submit_lease(Candidates(self._scope.keys(candidates)))
            with await result_of(asked) as lease:
                found = zip(positions, lease.sizes, strict=True)
                if left := {deleted[i]: size for i, size in found if size}:
                    announce(True, for_lmcache(left), list(left.values()))

        if len(candidates) > len(deleted):
            self._backend.jobs.start(look_for_others())


def _tell_listener(
    listener: L2AdapterListener, stored: bool, keys: list[ObjectKey], sizes: list[int]
) -> None:
    if stored:
        listener.on_l2_keys_stored(keys, sizes)
    else:
        listener.on_l2_keys_deleted(keys)


def _bitmap(length: int, positions: Collection[int]) -> Bitmap:
    bitmap = Bitmap(length)
    bitmap.batched_set(list(positions))
    return bitmap
