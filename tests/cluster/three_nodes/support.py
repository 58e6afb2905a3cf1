"""Chains and faults on the nodes of the cluster."""

import contextlib
import os
import time
from pathlib import Path

import kvflash
from tests.cluster.rig import fresh
from tests.support import KIB, MIB, block, blocks

STORED, DUPLICATE, DROPPED = kvflash.PutStatus
NAME, CAPACITY, SIZE = "three", 64 * MIB, 20_000


def folder_of(rig, number):
    return Path(rig.in_store(number, NAME, lambda node: node._open[1].paths[0]))


def put(client, chain, start=0, size=SIZE):
    return client.put(chain, blocks(chain[start:], size), start)


def put_on(rig, number, chain, start=0, size=SIZE):
    def there(client):
        return client.put(chain, blocks(chain[start:], size), start)

    return rig.on(number, NAME, there)


def spread(rig, client):
    """A chain with 2 blocks on node 1, then 1 here, then 3 on node 2."""
    chain = fresh(6)
    statuses = put_on(rig, 1, chain[:2]) + put(client, chain[:3], 2) + put_on(rig, 2, chain, 3)
    assert statuses == [STORED] * 6
    return chain


@contextlib.contextmanager
def store_patched(rig, number, method, wrap):
    """A fault: that node's store has `wrap(the method)` in the method's place."""
    rig.in_store(number, NAME, lambda n: setattr(n._store, method, wrap(getattr(n._store, method))))
    try:
        yield
    finally:
        rig.in_store(number, NAME, lambda node: delattr(node._store, method))


def gated(path):
    """Holds calls, and counts them in `path`'s length, until `path` is removed."""
    path.touch()

    def wrap(call):
        def held(*arguments, **options):
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, path.stat().st_size + 1)
            while path.exists():
                time.sleep(0.01)
            return call(*arguments, **options)

        return held

    return wrap


def label_on_each_node(rig, labels):
    """A flushed block on each node."""
    chain = fresh(3)
    for number, key in enumerate(chain):

        def there(client, key=key):
            client.put([key], [block(key, SIZE)], labels=labels)
            client.flush()

        rig.on(number, NAME, there)
    return chain


def on_drives(home, key):
    files = [path for path in home.glob("node-*/**/*") if path.is_file()]
    return any(block(key, SIZE)[:64] in path.read_bytes() for path in files)


def quota_limits(rig, number):
    return rig.in_store(number, NAME, lambda node: [quota.limit_bytes for quota in node.quotas()])


def pinned_on_nodes(rig):
    return [rig.stats(number, NAME).pinned_bytes // (20 * KIB) for number in range(3)]
