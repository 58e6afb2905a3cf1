"""Runs vLLM's jobs as reads and writes of its shared buffer, with no copy."""

import contextlib
import logging
import threading
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from vllm.v1.kv_offload.tiering.base import JobResult, TransferJob

from kvflash.adapters.backend import Backend, Writer, result_of
from kvflash.adapters.vllm import releases
from kvflash.adapters.vllm.events import KvEventPublisher
from kvflash.adapters.vllm.request import Request
from kvflash.core.stats import PutStatus

logger = logging.getLogger("kvflash")

_FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


@dataclass
class _Transfer:
    job: TransferJob
    request: Request
    chain: dict[bytes, bytes]
    """The request's chunks, up to the job's last."""
    rows: dict[bytes, int]
    """Where in the buffer each of the job's chunks lies."""
    done: set[bytes] = field(default_factory=set)
    transferred_chunks: int = 0
    elapsed_s: float = 0.0
    ended: threading.Event = field(default_factory=threading.Event)
    """Once set, the fields above are final and nothing touches the rows."""


class Transfers:
    """Only vLLM's threads may call, one at a time. Only `drain` waits."""

    def __init__(
        self,
        backend: Backend,
        writer: Writer,
        model: str,
        dtype: str,
        publisher: KvEventPublisher,
        buffer: memoryview,
        deadline_s: float | None,
    ) -> None:
        self._backend = backend
        self._writer = writer
        self._model = model
        self._dtype = _FP8_DTYPES.get(dtype, dtype)
        self._publisher = publisher
        self._chunk_bytes = buffer.nbytes // len(buffer)
        self._bytes = buffer.cast("B")
        self._deadline_s = deadline_s
        self._transfers: list[_Transfer] = []
        self._abandoned: list[_Transfer] = []
        self._refused: list[JobResult] = []

    def submit_load(self, job: TransferJob, request: Request) -> None:
        transfer = self._begin(job, request)
        request.loaded_chunks += len(transfer.rows)
        self._backend.jobs.start(
            self._run(transfer, self._load(transfer, request.leases.pop_all()))
        )

    def submit_store(self, job: TransferJob, request: Request) -> None:
        transfer = self._begin(job, request)
        self._backend.jobs.start(self._run(transfer, self._store(transfer)))

    def refuse(self, job: TransferJob) -> None:
        self._refused.append(JobResult(job_id=job.job_id, success=False))

    def take_results(self) -> list[JobResult]:
        results, running, self._refused = self._refused, [], []
        for transfer in self._transfers:
            if transfer.ended.is_set():
                results.append(self._finish(transfer))
            elif self._is_hung(transfer):
                results.append(self._abandon(transfer))
            else:
                running.append(transfer)
        self._transfers = running
        return results

    def drain(self) -> None:
        """Waits for all jobs. Only a load from a hung drive can outlast the store's deadline.

        It cannot be abandoned here: vLLM reuses all rows next, and a late read would corrupt them.
        """
        for transfer in (*self._transfers, *self._abandoned):
            while not transfer.ended.wait(self._deadline_s):
                if self._is_hung(transfer):
                    logger.error("kvflash: vLLM's reset waits for a hung drive to release a buffer")

    def close(self) -> None:
        """vLLM cannot unmap its buffer while there is a view of it. A hung job keeps its own."""
        self._bytes.release()

    def _begin(self, job: TransferJob, request: Request) -> _Transfer:
        rows = releases.claim_rows(job)
        request.has_jobs = True
        chain = request.chain(rows)
        while chain and next(reversed(chain)) not in rows:
            chain.popitem()
        self._transfers.append(transfer := _Transfer(job, request, chain, rows))
        return transfer

    async def _run(self, transfer: _Transfer, io: Awaitable[None]) -> None:
        started = time.monotonic()
        try:
            with self._publisher.moving(transfer.rows, transfer.request.context):
                await io
        except Exception:
            logger.exception("kvflash: a job of %d chunks failed", len(transfer.rows))
        finally:
            transfer.elapsed_s = time.monotonic() - started
            transfer.ended.set()

    async def _load(self, transfer: _Transfer, leases: contextlib.ExitStack) -> None:
        with leases:
            chain, rows = transfer.chain, transfer.rows
            buffers = [self._row(rows[name]) if name in rows else None for name in chain]
            hits = await result_of(self._backend.store.submit_get_into(chain.values(), buffers))
        loaded = {n: key for (n, key), hit in zip(chain.items(), hits, strict=True) if hit}
        transfer.done = rows.keys() & loaded.keys()
        transfer.transferred_chunks = len(transfer.done)
        chunks = {name: loaded[name] for name in rows if name in loaded}
        await self._publisher.catch_up(chunks, transfer.request.context)

    async def _store(self, transfer: _Transfer) -> None:
        chain, rows = transfer.chain, transfer.rows
        blocks = [self._row(rows[name]) if name in rows else None for name in chain]
        keys, names = list(chain.values()), transfer.request.scope.stored_names(chain)
        tenant = transfer.request.tenant
        statuses = await self._writer.put(
            keys, blocks, self._model, tenant, names=names, dtype=self._dtype
        )
        kept = {
            name: key
            for (name, key), status in zip(chain.items(), statuses, strict=True)
            if name in rows and status != PutStatus.DROPPED
        }
        transfer.done, transfer.transferred_chunks = set(kept), statuses.count(PutStatus.STORED)
        await self._publisher.catch_up(kept, transfer.request.context)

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
            transfer_bytes=transfer.transferred_chunks * self._chunk_bytes,
        )

    def _is_hung(self, transfer: _Transfer) -> bool:
        """A load past its deadline may just be large, so a drive must have failed too."""
        return (
            transfer.job.is_promotion
            and self._deadline_s is not None
            and time.monotonic() - transfer.job.submit_time > self._deadline_s
            and self._backend.exporter.stats.failed_drives > 0
        )

    def _abandon(self, transfer: _Transfer) -> JobResult:
        """Fails a hung load. vLLM does not reuse its rows until the kernel has ended the read."""
        transfer.request.failed.update(transfer.rows)
        self._abandoned = [t for t in self._abandoned if not t.ended.is_set()] + [transfer]
        return JobResult(job_id=transfer.job.job_id, success=False, deferred_release=transfer.ended)
