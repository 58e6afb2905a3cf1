"""A client's view of the cluster: which nodes have a store, and the links to them."""

import logging
import threading
from typing import Any

from ray.exceptions import ActorDiedError

from kvflash.cluster import control, membership
from kvflash.cluster.changes import Change
from kvflash.cluster.links import Link, Request
from kvflash.cluster.node import StoreInfo
from kvflash.cluster.supervisor import Member
from kvflash.io.waiting import Waiter

logger = logging.getLogger("kvflash")

_OPENING_TIMEOUT_S = 60.0


class ClusterView:
    """Making one blocks. While the supervisor is down, the last list of members is used."""

    def __init__(self, name: str, deadline_s: float) -> None:
        self._name = name
        self._deadline_s = deadline_s
        self._supervisor = self._link_to(control.find_supervisor(name))
        self._lock = threading.Lock()
        self._version = ""
        self._asked: Request | None = None
        self.node_id = membership.own_node_id()
        self.members: list[Member] = []
        self.links: dict[str, Link] = {}
        """By node id. The dict is replaced rather than changed, so readers need no lock."""
        self.opened: StoreInfo | None = None
        """This node's store, as last listed. It stays set while the store is away."""
        self.stopped = False
        """The supervisor has gone for good."""
        actor = self._supervisor.actor
        self._update("", control.await_members(actor, _OPENING_TIMEOUT_S, self.node_id))
        for member in self.members:
            if member.node_id == self.node_id and member.error:
                logger.warning(
                    "kvflash: puts are dropped, as this node has no store: %s", member.error
                )

    @property
    def own(self) -> Link | None:
        return self.links.get(self.node_id)

    def usable(self) -> dict[str, Link]:
        return {node_id: link for node_id, link in self.links.items() if link.usable}

    def usable_own(self) -> Link | None:
        return link if (link := self.own) and link.usable else None

    def usable_peers(self) -> list[Link]:
        return [link for node_id, link in self.usable().items() if node_id != self.node_id]

    def record(self, change: Change) -> Change | None:
        """The change with its number in the supervisor's log, or None if that does not answer."""
        link = self._supervisor
        return None if link.overdue else link.send("record", change).blocking_answer()

    async def ask_all(self, waiter: Waiter, method: str, *arguments: Any) -> dict[str, Any]:
        """The answers by node id. A node may take any time, as long as it answers pings."""
        asked = {
            node_id: link.send(method, *arguments, no_deadline=True)
            for node_id, link in self.links.items()
            if not link.overdue
        }
        answers = {node_id: await request.answer(waiter) for node_id, request in asked.items()}
        return {node_id: answer for node_id, answer in answers.items() if answer is not None}

    async def change_all(
        self, waiter: Waiter, subject: str, method: str, *arguments: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """`ask_all` with a fresh list of members. Also gives the ids of those that did not answer.

        It logs them too, where `subject` names the change, as in "a purge".
        """
        link = self._supervisor
        if link.usable and (listed := await link.send("members", self._version).answer(waiter)):
            self._update(*listed)
        members = self.members
        for link in self.links.values():  # Ping all now, so that frozen nodes time out together.
            if not link.overdue:
                link.send("ping")
        answers = await self.ask_all(waiter, method, *arguments)
        if missed := [member.node_id for member in members if member.node_id not in answers]:
            nodes = ", ".join(node_id[:8] for node_id in missed)
            logger.warning("kvflash: %s did not reach these nodes: %s", subject, nodes)
        return answers, missed

    def tick(self) -> None:
        """Takes the supervisor's last list of members and asks for the next, without waiting."""
        if self._asked:
            if not (future := self._asked.future).done():
                return
            if (error := future.exception()) is None:
                self._update(*future.result())
                self.stopped = False
            elif isinstance(error, ActorDiedError):
                self.stopped = True
                if actor := membership.find_actor(self._name):  # It was started again.
                    self._supervisor = self._link_to(actor)
        self._asked = self._supervisor.send("members", self._version)

    def _link_to(self, supervisor: Any) -> Link:
        return Link(f"the supervisor of {self._name!r}", supervisor, self._deadline_s)

    def _update(self, version: str, members: list[Member] | None) -> None:
        if members is None:
            return
        with self._lock:
            links = {}
            for member in members:
                # Keep the link in any state: a restarted supervisor lists all stores as opening.
                link = self.links.get(member.node_id)
                if link and member.actor is not None and link.actor == member.actor:
                    links[member.node_id] = link
                elif member.state == "serving":
                    links[member.node_id] = Link(member.label, member.actor, self._deadline_s)
                if member.node_id == self.node_id and member.opened:
                    self.opened = member.opened
            self._version, self.members, self.links = version, members, links
