"""Runs vLLM's jobs on the backend's threads, straight on its shared buffer."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, field

from vllm.v1.kv_offload.tiering.base import JobResult, TransferJob

from kvflash.adapters.backend import Backend
from kvflash.adapters.vllm.events import KvEventPublisher
from kvflash.adapters.vllm.request import Request
from kvflash.core.stats import PutStatus

logger = logging.getLogger("kvflash")

_MOST_WAITING_TOUCHES = 1024


@dataclass
class _Transfer:
    job: TransferJob
    request: Request
    chain: dict[bytes, bytes]
    """The request's chunks, up to the job's last."""
    rows: dict[bytes, int]
    """Where in the buffer each of the job's chunks lies."""
    pins: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    future: Future[None] | None = None
    done: set[bytes] = field(default_factory=set)
    moved_chunks: int = 0
    elapsed_s: float = 0.0
    ended: threading.Event = field(default_factory=threading.Event)
    """Once set, the fields above are final and nothing touches the rows."""


class Transfers:
    """Only vLLM's threads, which take turns, may call. Only `drain` waits."""

    def __init__(
        self,
        backend: Backend,
        publisher: KvEventPublisher,
        buffer: memoryview,
        deadline_s: float | None,
    ) -> None:
        self._backend = backend
        self._publisher = publisher
        self._chunk_bytes = buffer.nbytes // len(buffer)
        self._bytes = buffer.cast("B")
        self._deadline_s = deadline_s
        self._transfers: list[_Transfer] = []
        self._abandoned: list[_Transfer] = []
        self._touches: list[Future[None]] = []

    def submit_load(self, job: TransferJob, request: Request) -> None:
        transfer = self._begin(job, request)
        request.loaded_chunks += len(transfer.rows)
        if self._backend.local:
            keys = [key for name in transfer.rows for key in request.keys(name)]
            transfer.pins.enter_context(self._backend.store.pin(keys))
        self._submit(self._backend.readers, self._load, transfer)

    def submit_store(self, job: TransferJob, request: Request) -> None:
        self._submit(self._backend.writers, self._store, self._begin(job, request))

    def submit_touch(self, request: Request) -> None:
        """The request must have finished, since another thread reads it."""
        self._touches = [touch for touch in self._touches if not touch.done()]
        if len(self._touches) < _MOST_WAITING_TOUCHES:
            self._touches.append(self._backend.writers.submit(self._touch, request))

    def take_results(self) -> list[JobResult]:
        results, running = [], []
        for transfer in self._transfers:
            if transfer.ended.is_set():
                results.append(self._finish(transfer))
            elif self._is_stuck(transfer):
                results.append(self._abandon(transfer))
            else:
                running.append(transfer)
        self._transfers = running
        return results

    def drain(self) -> None:
        """Jobs end by the store's deadline, but for a load into rows that a hung drive holds.

        vLLM reuses all rows after a drain, and that drive's late answer would overwrite them.
        """
        for transfer in (*self._transfers, *self._abandoned):
            while not transfer.ended.wait(self._deadline_s):
                if self._is_stuck(transfer):
                    logger.error("kvflash: vLLM's reset waits for a hung drive to release a buffer")
        wait(self._touches)

    def close(self) -> None:
        """vLLM cannot unmap its buffer while there is a view of it. A hung job keeps its own."""
        self._bytes.release()

    def _begin(self, job: TransferJob, request: Request) -> _Transfer:
        rows = dict(zip(job.keys, job.chunk_ids.tolist(), strict=True))
        request.has_jobs = True
        chain = request.chain(rows)
        while chain and next(reversed(chain)) not in rows:
            chain.popitem()
        return _Transfer(job, request, chain, rows)

    def _submit(
        self, pool: Executor, move: Callable[[_Transfer], None], transfer: _Transfer
    ) -> None:
        self._transfers.append(transfer)
        transfer.future = pool.submit(self._run, move, transfer)

    def _run(self, move: Callable[[_Transfer], None], transfer: _Transfer) -> None:
        started = time.monotonic()
        try:
            with transfer.pins:
                move(transfer)
        except Exception:
            logger.exception("kvflash: a job of %d chunks failed", len(transfer.rows))
        finally:
            transfer.elapsed_s = time.monotonic() - started
            transfer.ended.set()

    def _load(self, transfer: _Transfer) -> None:
        chain, rows = transfer.request.find(transfer.chain), transfer.rows
        buffers = [self._row(rows[name]) if name in rows else None for name in chain]
        hits = self._backend.store.get_into(chain.values(), buffers)
        loaded = {n: key for (n, key), hit in zip(chain.items(), hits, strict=True) if hit}
        transfer.done = rows.keys() & loaded.keys()
        transfer.moved_chunks = len(transfer.done)
        self._publisher.add({n: loaded[n] for n in rows if n in loaded}, transfer.request.context)

    def _store(self, transfer: _Transfer) -> None:
        chain = transfer.request.find(transfer.chain)
        # Nothing is ever written under an adopted chunk's key.
        rows = {n: row for n, row in transfer.rows.items() if chain[n] == transfer.chain[n]}
        new = [name for name in chain if name in rows]
        # A put takes a chain's end, but a job has gaps where vLLM's buffer had a chunk already.
        ordered = [name for name in chain if name not in rows] + new
        blocks = [self._row(rows[name]) for name in new]
        statuses = self._backend.write([chain[n] for n in ordered], blocks, len(chain) - len(new))
        if ordered != list(chain):
            self._backend.store.touch(chain.values())
        dropped = {n for n, each in zip(new, statuses, strict=True) if each == PutStatus.DROPPED}
        kept = [name for name in chain if name in transfer.rows and name not in dropped]
        transfer.done, transfer.moved_chunks = set(kept), statuses.count(PutStatus.STORED)
        self._publisher.add({name: chain[name] for name in kept}, transfer.request.context)

    def _touch(self, request: Request) -> None:
        self._backend.store.touch(request.find(request.chain()).values())

    def _row(self, number: int) -> memoryview:
        return self._bytes[number * self._chunk_bytes : (number + 1) * self._chunk_bytes]

    def _finish(self, transfer: _Transfer) -> JobResult:
        job, failed = transfer.job, transfer.rows.keys() - transfer.done
        if job.is_promotion:
            transfer.request.failed |= failed
        return JobResult(
            job_id=job.job_id,
            success=not failed,
            successful_keys=transfer.done if job.is_promotion and failed else None,
            transfer_time=transfer.elapsed_s,
            transfer_bytes=transfer.moved_chunks * self._chunk_bytes,
        )

    def _is_stuck(self, transfer: _Transfer) -> bool:
        """Age alone would also give up a long load from a sound drive."""
        return (
            transfer.job.is_promotion
            and self._deadline_s is not None
            and time.monotonic() - transfer.job.submit_time > self._deadline_s
            and self._backend.exporter.stats.failed_drives > 0
        )

    def _abandon(self, transfer: _Transfer) -> JobResult:
        """The request goes on, and vLLM sets the rows aside until the kernel lets go of them."""
        if transfer.future and transfer.future.cancel():
            transfer.pins.close()
            transfer.ended.set()
        transfer.request.failed.update(transfer.rows)
        self._abandoned = [t for t in self._abandoned if not t.ended.is_set()] + [transfer]
        return JobResult(job_id=transfer.job.job_id, success=False, deferred_release=transfer.ended)
