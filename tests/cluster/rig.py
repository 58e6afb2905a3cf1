"""Real Ray nodes on loopback, and clients in processes on any of them."""

import contextlib
import itertools
import os
import signal

import pytest

from tests.support import keys

ray = pytest.importorskip("ray")

from ray._private import ray_constants  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from kvflash.adapters import ray as adapter  # noqa: E402
from kvflash.cluster import control, membership, supervisor  # noqa: E402
from kvflash.cluster import node as node_actor  # noqa: E402, F401

PATIENT_S = 30  # No loaded machine makes a healthy node miss this deadline.
_numbers = itertools.count(0, 100_000)


def fresh(count):
    """A chain that no test has used."""
    first = next(_numbers)
    return keys(first, first + count)


@ray.remote(num_cpus=0, runtime_env=supervisor.NORMAL_PRIORITY)
class Visitor:
    def run(self, name, function, *arguments):
        with adapter.connect_sync(name, deadline_s=PATIENT_S) as client:
            return function(client, *arguments)

    def hold(self, name, function):
        self.held = function(adapter.connect_sync(name, deadline_s=PATIENT_S))


class Rig:
    """Node 0 is the head, where the tests run."""

    def __init__(self, patch, node_count=3):
        patch.setenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        membership.omit_dashboard()
        self._cluster, self.nodes, self._visitors = Cluster(), [], {}
        checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 300,
            "health_check_failure_threshold": 5,
        }
        config = checks if node_count > 1 else {}  # They find a killed peer sooner.
        self.add_node(include_dashboard=False, no_monitor=True, _system_config=config)
        for _ in range(1, node_count):
            self.add_node()
        patch.setenv("RAY_ADDRESS", self._cluster.address)
        ray.init(log_to_driver=False)

    def close(self):
        ray.shutdown()
        self._cluster.shutdown()

    def add_node(self, **options):
        options |= {"num_cpus": 0, "object_store_memory": 300 << 20, "include_log_monitor": False}
        self.nodes.append(self._cluster.add_node(**options))

    def kill_node(self, number, name):
        """With no warning to Ray or to the store."""
        os.kill(self.store_pid(number, name), signal.SIGKILL)
        self._cluster.remove_node(self.nodes.pop(number), allow_graceful=False)

    def id(self, number):
        return self.nodes[number].node_id

    def new_visitor(self, number):
        return Visitor.options(label_selector={"ray.io/node-id": self.id(number)}).remote()

    def on(self, number, name, function, *arguments):
        """`function(client, *arguments)`, in another process, on that node."""
        if self.id(number) not in self._visitors:
            self._visitors[self.id(number)] = self.new_visitor(number)
        return ray.get(self._visitors[self.id(number)].run.remote(name, function, *arguments))

    def in_store(self, number, name, function):
        """`function(actor)`, inside the actor that keeps that node's store open."""
        actor = membership.find_actor(f"{name}/{self.id(number)}")
        return ray.get(actor.__ray_call__.remote(function))

    def store_pid(self, number, name):
        return self.in_store(number, name, lambda _: os.getpid())

    def server_pid(self, number, name):
        return self.in_store(number, name, lambda node: node._status()["pid"])

    @contextlib.contextmanager
    def frozen(self, number, name, server=False):
        """Its actor, or else its store's server."""
        pid = (self.server_pid if server else self.store_pid)(number, name)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def stats(self, number, name):
        return {member.node_id: stats for member, stats in control.survey(name)}[self.id(number)]
