"""Three Ray nodes on this machine's loopback: read rates, and hits on a trace."""

import argparse
import contextlib
import hashlib
import os
import random
import secrets
import statistics
import tempfile
import time
from pathlib import Path

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only.
    "RAY_AUTH_MODE": "token",
}
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(16))

import numpy as np
import ray
from ray.cluster_utils import Cluster

import kvflash
from kvflash.adapters import ray as adapter
from kvflash.cluster.membership import omit_dashboard
from kvflash.sizing.traces.trace import read_trace

MIB = 1 << 20
NODES = 3
PATIENT_S = 60
ROUND_BYTES = 256 * MIB
TRACE_BLOCK_BYTES = 16 << 10


@contextlib.contextmanager
def three_nodes():
    """Gives the node ids. The first is this process's."""
    omit_dashboard()
    cluster = Cluster()
    options = {"num_cpus": 0, "object_store_memory": 1024 * MIB, "include_log_monitor": False}
    try:
        nodes = [cluster.add_node(include_dashboard=False, no_monitor=True, **options)]
        nodes += [cluster.add_node(**options) for _ in range(NODES - 1)]
        ray.init(cluster.address, log_to_driver=False, logging_level="ERROR")
        yield [node.node_id for node in nodes]
    finally:
        ray.shutdown()
        cluster.shutdown()


@ray.remote(num_cpus=0, enable_task_events=False)
class Replica:
    """A process on some node. It also holds in RAM what it has put, for the baseline."""

    def __init__(self):
        self.client = adapter.connect_sync(deadline_s=PATIENT_S)

    def fill(self, chains, block_bytes):
        self.arrays = []
        for chain in chains:
            self.arrays.append(payload(chain, block_bytes))
            self.client.put(chain, list(self.arrays[-1]))
        self.client.flush()

    def array(self, number):
        return self.arrays[number]

    def serve(self, chain):
        return serve(self.client, chain)


def replica_on(node_id):
    return Replica.options(label_selector={"ray.io/node-id": node_id}).remote()


def payload(chain, block_bytes):
    words = np.random.default_rng(int.from_bytes(chain[0])).bit_generator.random_raw
    return words(len(chain) * block_bytes // 8).view(np.uint8).reshape(len(chain), block_bytes)


def measure_reads(client, store, replica, block_bytes, call_bytes, rounds):
    """Median GB/s of each way to get the same bytes, one call at a time, taking turns."""
    count = call_bytes // block_bytes
    chains = [
        [secrets.token_bytes(32) for _ in range(count)] for _ in range(ROUND_BYTES // call_bytes)
    ]
    ray.get(replica.fill.remote(chains, block_bytes))
    target = np.frombuffer(kvflash.allocate(count * block_bytes), np.uint8).reshape(count, -1)
    rows = list(target)
    for chain in chains:
        store.put(chain, list(payload(chain, block_bytes)))
    store.flush()

    def get_into(number, source=client):
        assert all(source.get_into(chains[number], rows))

    def get(number, source=client):
        assert all(source.get(chains[number]))

    ways = {
        "ray.get": lambda number: ray.get(replica.array.remote(number)),
        "ray.get, copied": lambda n: np.copyto(target, ray.get(replica.array.remote(n))),
        "get_into": get_into,
        "local get_into": lambda number: get_into(number, store),
        "get": get,
        "local get": lambda number: get(number, store),
    }
    rates = {name: [] for name in ways}
    for turn in range(1 + rounds):  # The first touches Ray's shared memory, and does not count.
        for name, way in list(ways.items())[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            for number in range(len(chains)):
                way(number)
            rates[name].append(len(chains) * target.size / (time.perf_counter() - started) / 1e9)
    for chain in chains:
        assert all(client.get_into(chain, rows))
        assert np.array_equal(target, payload(chain, block_bytes))
        assert not client.delete(chain)
        store.delete(chain)
    return {name: statistics.median(each[1:]) for name, each in rates.items()}


def reads(args, directory, node_ids):
    adapter.start(directory / "cluster", "1GiB", ram=args.ram)
    with (
        adapter.connect_sync(deadline_s=PATIENT_S) as client,
        kvflash.open_sync(directory / "one", "1GiB", ram=args.ram) as store,
    ):
        for where, node_id in (("within a node", node_ids[0]), ("between nodes", node_ids[1])):
            replica = replica_on(node_id)
            for call_mib in args.call_mib:
                rates = measure_reads(
                    client, store, replica, args.block_bytes, call_mib * MIB, args.rounds
                )
                shown = [f"{name} {rate:.2f} GB/s" for name, rate in rates.items()]
                for call in ("get_into", "get"):
                    baseline = f"local {call}" if node_id == node_ids[0] else "ray.get"
                    shown.append(f"{call} / {baseline} = {rates[call] / rates[baseline]:.2f}")
                print(f"{where}, {call_mib} MiB a call: {', '.join(shown)}", flush=True)
            ray.kill(replica)


def serve(store, chain):
    """A request's hits, each read back and compared."""

    def block(key):
        return hashlib.sha512(key).digest() * (TRACE_BLOCK_BYTES // 64)

    found = store.get_prefix(chain)
    assert all(view.tobytes() == block(key) for key, view in zip(chain, found, strict=False))
    store.put(chain, [block(key) for key in chain[len(found) :]], len(found))
    return len(found)


def hits(args, directory, node_ids):
    chains = [request.keys for request in read_trace(args.trace)]
    node_bytes = args.blocks // NODES * TRACE_BLOCK_BYTES
    # So little staging that it adds no cache.
    adapter.start(directory / "cluster", node_bytes, staging=node_bytes // 50, compress=False)
    replicas, choices = [replica_on(node_id) for node_id in node_ids], random.Random(0)
    together = sum(ray.get(choices.choice(replicas).serve.remote(chain)) for chain in chains)
    all_bytes = NODES * node_bytes
    with kvflash.open_sync(
        directory / "one", all_bytes, staging=all_bytes // 50, compress=False
    ) as store:
        alone = sum(serve(store, chain) for chain in chains)
    total = sum(map(len, chains))
    print(
        f"{args.blocks} blocks: hit ratio {together / total:.4f} on {NODES} nodes, "
        f"{alone / total:.4f} in one store of their combined size: {together / alone:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".")
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("reads", help="read rates, against a local store's and Ray's own")
    part.add_argument("--block-bytes", type=int, default=MIB)
    part.add_argument("--call-mib", type=int, nargs="+", default=[16, 64, 256])
    part.add_argument("--rounds", type=int, default=5)
    part.add_argument("--ram", default="0", help="each store's RAM tier, which makes it private")
    part.set_defaults(run=reads)
    part = parts.add_parser("hits", help="a trace's requests, each sent to a node at random")
    part.add_argument("trace")
    part.add_argument("--blocks", type=int, default=9139, help="the nodes' combined capacity")
    part.set_defaults(run=hits)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.directory) as directory, three_nodes() as node_ids:
        try:
            args.run(args, Path(directory), node_ids)
        finally:
            adapter.stop()


if __name__ == "__main__":
    main()
