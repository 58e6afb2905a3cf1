"""The process that gets killed. It keeps its ledger in a file, and says how far it has come."""

import pickle
import random

import kvflash
from tests.crash.workload import Ledger, Workload
from tests.support import KIB, MIB

CAPACITY_BYTES = 4 * MIB
# LRU evicts none of the latest puts. A put of 4 blocks follows, and the store holds over 150.
_SAFE_PUTS = 24


def work_until_killed(seed, ledger_file, paths, pipe):
    rng = random.Random(seed)
    ledger = pickle.loads(ledger_file.read_bytes()) if ledger_file.exists() else Ledger()
    first = len(ledger.sizes)

    def publish():
        oldest = max(first, len(ledger.sizes) - _SAFE_PUTS)
        owed = [n for n, serial in ledger.flushed.items() if serial >= oldest or n in ledger.hot]
        ledger.flushed = {number: ledger.flushed[number] for number in owed}
        draft = ledger_file.with_suffix(".new")
        draft.write_bytes(pickle.dumps(ledger))
        draft.replace(ledger_file)

    options = rng.choice([{}, {"ram": 256 * KIB}, {"ram": 256 * KIB, "write_back": True}])
    options = options | {"compress": seed % 2 == 0}
    ioengine = rng.choice(["auto", "threads"])
    pipe.send("opening")
    store = kvflash.open_sync(paths, CAPACITY_BYTES, ioengine=ioengine, **options)
    load = Workload(store, ledger, rng, publish=publish)
    while not store.stats().moved_bytes:
        load.step()
    pipe.send("compacting")
    while True:
        load.step()
