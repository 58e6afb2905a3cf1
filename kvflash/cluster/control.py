"""Starts, describes and stops the stores of a cluster."""

import contextlib
import dataclasses
import logging
import re
import time
from collections.abc import Sequence
from typing import Any, Unpack

import ray

from kvflash.cluster import membership
from kvflash.cluster.links import Link
from kvflash.cluster.supervisor import Member, spawn_supervisor
from kvflash.core.errors import DriveError, Error
from kvflash.core.stats import Stats
from kvflash.volume.options import OpenOptions, Options, PathArgument

logger = logging.getLogger("kvflash")

_OPENING_TIMEOUT_S = 600.0
_SUPERVISOR_TIMEOUT_S = 60.0
_DEADLINE_S = 10.0


class NotRunningError(Error):
    """There are no stores of that name."""


def start(
    paths: PathArgument | Sequence[PathArgument],
    capacity: int | str | None = None,
    *,
    name: str = "kvflash",
    **store_options: Unpack[OpenOptions],
) -> None:
    """Gives each Ray node, present or to come, a store of `capacity`. They run until `stop`.

    Without a Ray cluster, it starts one on this machine's loopback. It raises if no node can
    open its store, and logs those that cannot if some can.
    """
    check_name(name)
    options = Options.parse(paths, capacity, store_options)
    if "shared" not in store_options and not options.ram_bytes:
        # The store stays private to its actor if it has a RAM tier, which all of the node's
        # clients then use, or an option that a shared store refuses.
        with contextlib.suppress(ValueError):
            options = Options.parse(options.paths, capacity, {**store_options, "shared": True})
    membership.join(or_start=True)
    running = membership.find_actor(name)
    supervisor = running or spawn_supervisor(name, options)
    try:
        _check_same(name, _ask_supervisor(supervisor.settings.remote()), options)
    except ray.exceptions.ActorDiedError as error:
        ray.kill(supervisor)
        membership.leave_if_idle()
        cause = str(error).strip().rpartition("\n")[2]
        raise Error(f"Ray cannot run kvflash ({cause}); install it on every node") from error
    members = await_members(supervisor, _OPENING_TIMEOUT_S)
    failures = [(member, member.error) for member in members if member.error]
    if failures and not any(member.state == "serving" for member in members):
        if not running:
            stop(name)
        raise failures[0][1]
    for member, failure in failures:
        logger.warning("kvflash: %s has no store: %s", member.label, failure)


def stop(name: str = "kvflash") -> None:
    """Flushes and closes the stores. Their blocks stay on the drives for the next `start`.

    If a drive failed, it stops them all and then raises `DriveError`. A silent node is only logged.
    """
    try:
        supervisor = find_supervisor(name)
    except NotRunningError:
        logger.warning("kvflash: no cluster named %r is running, so none was stopped", name)
        return
    members = [member for member in _ask_supervisor(supervisor.retire.remote()) if member.actor]
    closing = [_link(member).send("close", no_deadline=True) for member in members]
    failures = []
    for member, request in zip(members, closing, strict=True):
        if isinstance(outcome := request.blocking_answer(), DriveError):
            failures.append(f"{member.label}: {outcome}")
        ray.kill(member.actor)
    ray.kill(supervisor)
    give_up = time.monotonic() + _DEADLINE_S
    while membership.find_actor(name) and time.monotonic() < give_up:
        time.sleep(0.05)
    membership.leave_if_idle()
    if failures:
        raise DriveError("; ".join(failures))


def survey(name: str) -> list[tuple[Member, Stats | None]]:
    """Each node, with its store's stats if it answers."""
    members: list[Member] = _ask_supervisor(find_supervisor(name).members.remote())[1]
    asked = [_link(m).send("stats", {}) if m.state == "serving" else None for m in members]
    stats = [request.blocking_answer() if request else None for request in asked]
    return list(zip(members, stats, strict=True))


def find_supervisor(name: str) -> Any:
    check_name(name)
    if not membership.join():
        raise NotRunningError(
            "no Ray cluster is running on this machine; `kvflash cluster start PATH` starts one"
        )
    if (supervisor := membership.find_actor(name)) is None:
        raise NotRunningError(
            f"no cluster named {name!r} is running; `kvflash cluster start PATH --name {name}` "
            "starts one"
        )
    return supervisor


def await_members(supervisor: Any, timeout_s: float, node_id: str | None = None) -> list[Member]:
    """The members, once all live nodes, or only that one, have opened their stores or failed."""
    give_up = time.monotonic() + timeout_s
    while True:
        members: list[Member] = _ask_supervisor(supervisor.members.remote())[1]
        settled = {member.node_id for member in members if member.state != "opening"}
        waiting = {node["NodeID"] for node in membership.live_nodes()} - settled
        if not waiting or (node_id and node_id not in waiting):
            return members
        if time.monotonic() > give_up:
            logger.warning("kvflash: some stores are still opening; see `kvflash cluster status`")
            return members
        time.sleep(0.1)


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"name must be made of letters, digits, '_', '.' and '-', not {name!r}")


def _link(member: Member) -> Link:
    return Link(member.label, member.actor, _DEADLINE_S)


def _ask_supervisor(reference: Any) -> Any:
    with contextlib.suppress(ray.exceptions.GetTimeoutError):
        return ray.get(reference, timeout=_SUPERVISOR_TIMEOUT_S)
    raise Error("the cluster's supervisor does not answer; check Ray's head with `ray status`")


def _check_same(name: str, running: Options, wanted: Options) -> None:
    for field in dataclasses.fields(Options):
        old, new = getattr(running, field.name), getattr(wanted, field.name)
        # A policy or clock object that was pickled no longer equals its original.
        incomparable = field.name in ("policy", "clock") and str not in (type(old), type(new))
        ignored = field.name in ("resize", "has_own_policy", "has_own_compress") or (
            field.name == "capacity_bytes" and new is None
        )
        if old != new and not incomparable and not ignored:
            option = field.name.removesuffix("_bytes")
            raise Error(
                f"a cluster named {name!r} is running with another value of {option}; "
                "stop it first, or pass another name"
            )
