"""The actor that gives each node a store and tells clients of them. No block passes through it."""

import secrets
import threading
import time
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal

import ray
from ray.exceptions import ActorUnavailableError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvflash.cluster.changes import Change, ChangeLog
from kvflash.cluster.membership import NAMESPACE, live_nodes
from kvflash.cluster.node import THREADS_BY_GROUP, NodeStore, StoreInfo
from kvflash.core.errors import Error
from kvflash.io.lifetime import Lifetime
from kvflash.volume.options import Options

_CHECK_S = 1.0
_RETRY_S = 5.0
_MAX_AWAY_NODES = 1024
# Ray runs its workers at niceness 15, and a store's server inherits that. Beside a busy process
# they would get 3% of a core, so requests would miss their deadlines and a restart would crawl.
NORMAL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


@dataclass(frozen=True)
class Member:
    node_id: str
    host: str
    actor: Any
    state: Literal["opening", "serving", "failed", "away"] = "opening"
    opened: StoreInfo | None = None
    error: Exception | None = None

    @property
    def label(self) -> str:
        return f"node {self.node_id[:8]} on {self.host}"


def spawn_supervisor(name: str, options: Options) -> Any:
    """On the head, since other nodes come and go."""
    return _spawn(Supervisor, name, name, options, resources={"node:__internal_head__": 0.001})


def _spawn(kind: type, name: str, *arguments: Any, **options: Any) -> Any:
    """The actor of that name, made if need be. It outlives this process, and Ray restarts it."""
    options |= {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
    remote: Any = ray.remote(runtime_env=NORMAL_PRIORITY, **options)
    naming = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    return remote(kind).options(**naming).remote(*arguments)


class Supervisor:
    """After a restart it finds the stores again by their actors' names."""

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self._members: dict[str, Member] = {}
        self._checks: dict[str, Future[Any]] = {}
        self._next_check_s: dict[str, float] = {}
        self._published: tuple[str, list[Member]] = ("", [])
        self._lock = threading.Lock()
        self._retired = False
        self._log = ChangeLog()
        self._reconcile()
        Lifetime(self._reconcile, lambda: None, 0, "supervisor").start()

    @ray.method(max_task_retries=-1)
    def settings(self) -> Options:
        return self._options

    @ray.method(max_task_retries=-1)
    def members(self, known_version: str = "") -> tuple[str, list[Member] | None]:
        """The list's version, and the list unless the caller has it."""
        version, members = self._published
        return version, None if version == known_version else members

    def record(self, change: Change) -> Change:
        return self._log.record(change)

    @ray.method(max_task_retries=-1)
    def missed(self, store_id: str | None, applied: int, quotas: dict[bytes, int]) -> list[Change]:
        return self._log.missed(store_id, applied, quotas)

    @ray.method(max_task_retries=-1)
    def retire(self) -> list[Member]:
        """Makes no more stores, and lists all as away, so that the clients leave them."""
        with self._lock:
            self._retired = True
            members = list(self._members.values())
            away = [replace(member, state="away", actor=None) for member in members]
            self._published = secrets.token_hex(8), away
            return members

    def _reconcile(self) -> None:
        """Gives each live node an actor, and publishes the members if one has changed."""
        live = {node["NodeID"]: node["NodeManagerHostname"] for node in live_nodes()}
        with self._lock:
            if self._retired:
                return
            for node_id, host in live.items():
                if node_id not in self._members:
                    self._members[node_id] = Member(node_id, host, self._spawn_node(node_id))
                self._members[node_id] = self._check(self._members[node_id])
            self._mark_away(live)
            members, published = list(self._members.values()), self._published[1]
            self._log.trim([each.opened.store_id if each.opened else None for each in members])
            if list(map(id, members)) != list(map(id, published)):
                self._published = secrets.token_hex(8), members

    def _spawn_node(self, node_id: str) -> Any:
        return _spawn(
            NodeStore,
            f"{self._name}/{node_id}",
            self._name,
            self._options,
            concurrency_groups=THREADS_BY_GROUP,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )

    def _check(self, member: Member) -> Member:
        """Asks the actor to open its store, or takes its answer. Gives `member` if unchanged."""
        node_id, now_s = member.node_id, time.monotonic()
        if (check := self._checks.get(node_id)) is None:
            if now_s >= self._next_check_s.get(node_id, 0):
                if member.state == "failed":  # Its actor may be gone for good.
                    member = replace(member, actor=self._spawn_node(node_id))
                behind = member.opened is not None and self._log.is_behind(member.opened.store_id)
                self._checks[node_id] = member.actor.open.remote(behind).future()
            return member
        if not check.done():
            return member
        del self._checks[node_id]
        self._next_check_s[node_id] = now_s + _CHECK_S
        if isinstance(failure := check.exception(), ActorUnavailableError):  # It is restarting.
            return member
        outcome = Error(str(failure).strip().rpartition("\n")[2]) if failure else check.result()
        if isinstance(outcome, Exception):
            self._next_check_s[node_id] = now_s + _RETRY_S
            return replace(member, state="failed", error=outcome)
        if (member.state, member.opened) == ("serving", outcome):
            return member
        return replace(member, state="serving", opened=outcome, error=None)

    def _mark_away(self, live: Container[str]) -> None:
        """A store that has left stays listed until it is back, so deletes report it as missed."""
        here = {
            member.opened.store_id
            for member in self._members.values()
            if member.opened and member.state == "serving" and member.node_id in live
        }
        gone = [member for member in self._members.values() if member.node_id not in live]
        for age, member in enumerate(reversed(gone)):
            self._checks.pop(member.node_id, None)
            self._next_check_s.pop(member.node_id, None)
            if member.opened is None or member.opened.store_id in here or age >= _MAX_AWAY_NODES:
                del self._members[member.node_id]
            elif member.state != "away":
                away = replace(member, state="away", actor=None, error=None)
                self._members[member.node_id] = away
