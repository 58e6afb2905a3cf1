"""The calls that count, limit, keep and purge blocks on every node."""

import logging
from typing import Any

from kvflash.cluster.changes import Change
from kvflash.cluster.cluster_view import ClusterView
from kvflash.cluster.own_store import OwnStore
from kvflash.core.errors import Error
from kvflash.core.labels import LabelUsage, PurgeResult, Quota
from kvflash.io.waiting import BLOCKING, Waiter, run_blocking, run_on_thread

logger = logging.getLogger("kvflash")


class Admin:
    """Each call first waits for the client's staged puts, so that it covers them.

    A purge or a quota runs on a thread, so it reaches all nodes even if its caller is cancelled.
    Any thread may call it.
    """

    def __init__(self, cluster: ClusterView, own: OwnStore) -> None:
        self._cluster = cluster
        self._own = own

    def usage(self) -> list[LabelUsage]:
        totals: dict[frozenset[tuple[str, str]], LabelUsage] = {}
        for row in self._rows_of_all_nodes("usage"):
            if known := totals.get(key := frozenset(row.labels.items())):
                blocks, nbytes = known.blocks + row.blocks, known.stored_bytes + row.stored_bytes
                row = LabelUsage(row.labels, blocks, nbytes)
            totals[key] = row
        return list(totals.values())

    def quotas(self) -> list[Quota]:
        """Each quota, as reported by the node that uses the most of it."""
        rows = sorted(self._rows_of_all_nodes("quotas"), key=lambda quota: quota.used_bytes)
        return list({frozenset(quota.labels.items()): quota for quota in rows}.values())

    async def purge(self, selector: bytes, erase: bool, waiter: Waiter) -> PurgeResult:
        change = Change("erase" if erase else "purge", selector)
        return await run_on_thread(lambda: self._purge(change), waiter)

    async def set_quota(self, selector: bytes, limit_bytes: int | None, waiter: Waiter) -> None:
        await run_on_thread(lambda: self._set_quota(selector, limit_bytes), waiter)

    async def keep(self, keys: list[bytes], for_s: float, waiter: Waiter) -> None:
        await run_on_thread(self._own.drain, waiter)
        answers, _ = await self._cluster.change_all(waiter, "a keep", "keep", keys, for_s)
        for answer in answers.values():
            if isinstance(answer, ValueError):
                raise answer

    def _rows_of_all_nodes(self, method: str) -> list[Any]:
        """Raises `Error` unless every node that has a store in service answers."""
        if not (links := self._cluster.links):
            raise Error(f"cannot tell the {method}: no node has a store in service")
        if not self._own.drain():
            raise Error(f"cannot tell the {method}: this node's store does not answer in time")
        answers = run_blocking(self._cluster.ask_all(BLOCKING, method))
        if silent := [link.label for node_id, link in links.items() if node_id not in answers]:
            raise Error(f"cannot tell the {method}: no answer from {', '.join(silent)}")
        return [row for rows in answers.values() for row in rows]

    def _purge(self, change: Change) -> PurgeResult:
        recorded = self._record(change)
        results, unreached = self._send(recorded or change)
        if unreached and not recorded:
            logger.warning("kvflash: the supervisor does not answer, so repeat the purge later")
        drives = [f"{node}:{drive}" for node, each in results.items() for drive in each.unreached]
        return PurgeResult(sum(each.blocks for each in results.values()), unreached + drives)

    def _set_quota(self, selector: bytes, limit_bytes: int | None) -> None:
        if (change := self._record(Change("quota", selector, limit_bytes))) is None:
            raise Error(
                "the cluster's supervisor does not answer, so the quota may not have changed; "
                "see `kvflash cluster status`"
            )
        for outcome in self._send(change)[0].values():
            if isinstance(outcome, ValueError) and limit_bytes is not None:
                # A store refuses only a new quota, so lifting it undoes it on the other nodes.
                self._set_quota(selector, None)
                raise outcome

    def _record(self, change: Change) -> Change | None:
        self._own.drain()
        return run_blocking(self._cluster.record(change, BLOCKING))

    def _send(self, change: Change) -> tuple[dict[str, Any], list[str]]:
        subject = "a quota" if change.kind == "quota" else "a purge"
        return run_blocking(self._cluster.change_all(BLOCKING, subject, "apply", change))
