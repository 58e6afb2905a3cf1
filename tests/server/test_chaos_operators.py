"""Operators who change, restart and erase a shared store at random, under load.

The test tells its clients what to keep, pin, delete and stage, so it has a model of the store. In
the background the clients fill the store with other blocks, and check every byte that they read.
"""

import contextlib
import itertools
import json
import random
import subprocess
import sys
from dataclasses import dataclass, field

import pytest

from kvflash.cli.main import main
from tests.server.rig import (
    assert_clean,
    client_process,
    kill_server,
    quarantined,
    server_pid,
    serving,
    shared,
    status,
    stopped,
)
from tests.support import KIB, MIB, block, disk_bytes, eventually, key, log_file, readable

CLIENTS, SIZE, DEADLINE_S = 3, 8 * KIB, 3
# For each line on its stdin, it makes a call and answers whether that was flushed.
CLIENT = f"""
    import contextlib, json, logging, random, threading, traceback
    logging.disable(logging.WARNING)
    store = kvflash.open_sync(sys.argv[1], shared=True, deadline_s={DEADLINE_S})
    rng, done, pins = random.Random(sys.argv[2]), threading.Event(), contextlib.ExitStack()
    threading.excepthook = lambda error: (traceback.print_exception(error.exc_value), os._exit(1))

    def churn():
        while not done.wait(0.005):
            start = 4 * rng.randrange(400)
            chain, size = keys(start, start + 4), [1, 5000, 64 * KIB, 200 * KIB][start // 4 % 4]
            expected = blocks(chain, size)
            rng.choice([store.put, store.put_nowait])(chain, expected)
            assert all(got in (None, want) for got, want in zip(store.get(chain), expected))

    def call(name, numbers, labels):
        chain = list(map(key, numbers))
        if name == "stage":
            store.put_nowait(chain, blocks(chain, {SIZE}), labels=labels)
            return False
        if name == "unpin":
            pins.close()
        elif name == "delete":
            store.delete(chain)
        elif name == "pin":
            pins.enter_context(store.pin(chain))
            if kvflash.PutStatus.DROPPED in store.put(chain, blocks(chain, {SIZE}), labels=labels):
                return False
        elif name == "keep":
            store.keep(chain, "1h")
        with contextlib.suppress(kvflash.DriveError):
            store.flush()
            return True
        return False

    (thread := threading.Thread(target=churn)).start()
    print(flush=True)
    for line in sys.stdin:
        print(json.dumps(call(*json.loads(line))), flush=True)
    done.set()
    thread.join()
    with contextlib.suppress(kvflash.DriveError):
        store.close()
"""


@dataclass
class Model:
    drives: list
    capacity_mib: int = 32
    removed: list = field(default_factory=list)
    kept: set = field(default_factory=set)
    gone: set = field(default_factory=set)
    quotas: dict = field(default_factory=dict)


def ask(client, name, numbers=(), labels=None):
    print(json.dumps([name, list(numbers), labels]), file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


class Operator:
    """Each method in `STEPS` acts on the store, and does the same to the model."""

    def __init__(self, folder, rng, stack, capsys):
        self.rng, self.stack, self.capsys = rng, stack, capsys
        self.new_paths = (folder / f"drive-{number}" for number in itertools.count())
        self.numbers = itertools.count(10**6)
        self.model = model = Model([next(self.new_paths), next(self.new_paths)])
        self.store = stack.enter_context(
            shared(model.drives, model.capacity_mib * MIB, deadline_s=DEADLINE_S)
        )
        self.clients = [self.start_client() for _ in range(CLIENTS)]
        assert [client.stdout.readline() for client in self.clients] == ["\n"] * CLIENTS

    def start_client(self):
        return self.stack.enter_context(client_process(CLIENT, self.path(), self.rng.random()))

    def path(self):
        return self.rng.choice(self.model.drives)

    def new_numbers(self, count):
        return list(itertools.islice(self.numbers, count))

    def command(self, *arguments):
        """Gives its exit status and its output."""
        code = main(list(map(str, arguments)))
        return code, "".join(self.capsys.readouterr())

    def maybe_paused(self, client):
        return stopped(client.pid) if self.rng.random() < 0.5 else contextlib.nullcontext()

    def change(self, *arguments):
        """Pins outlast it. Only a client that is paused in mid-write may have it put off."""
        pinning, other = self.rng.sample(self.clients, 2)
        is_pinned = ask(pinning, "pin", pinned := self.new_numbers(8))
        with self.maybe_paused(other):
            code, said = self.command(*arguments)
        if code:
            assert "stopped process" in said
            self.check()
            code, said = self.command(*arguments)
        assert code == 0, said
        self.wait_for_server()
        assert not is_pinned or readable(self.store, pinned, SIZE) == pinned
        ask(pinning, "unpin")

    def resize(self):
        capacity_mib = self.rng.choice([20, 24, 32, 48, 96])
        self.change("resize", self.path(), f"{capacity_mib}MiB")
        self.model.capacity_mib = capacity_mib

    def add_drive(self):
        model = self.model
        if len(model.drives) == 4:
            self.remove_drive()
        is_back = model.removed and self.rng.random() < 0.5
        path = model.removed[-1] if is_back else next(self.new_paths)
        self.change("drive", "add", self.path(), path)
        model.drives.append(model.removed.pop() if is_back else path)

    def remove_drive(self):
        if len(self.model.drives) == 1:
            self.add_drive()
        staying, leaving = self.rng.sample(self.model.drives, 2)
        self.change("drive", "remove", staying, leaving)
        self.model.drives.remove(leaving)
        self.model.removed.append(leaving)
        assert not log_file(leaving).exists()

    def serve_with_stale_arguments(self):
        model = self.model
        stale = self.rng.choice(
            [f"--capacity={model.capacity_mib + 1}MiB", next(self.new_paths), *model.removed[-2:]]
        )
        before = status(self.path())["open_id"]
        line = [sys.executable, "-m", "kvflash", "serve", self.path(), stale]
        done = subprocess.run(line, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert status(self.path())["open_id"] == before

    def serve_for_a_while(self):
        with serving(self.path(), f"--deadline={DEADLINE_S}s") as server:
            assert server.poll() is None
            eventually(lambda: server_pid(self.store) == server.pid)
            self.check()
            server.terminate()
            assert server.wait() == 0
        eventually(lambda: server_pid(self.store) != server.pid)

    def kill_server(self):
        with self.maybe_paused(self.rng.choice(self.clients)):
            kill_server(self.store)

    def kill_client(self):
        chosen = self.rng.randrange(CLIENTS)
        self.clients[chosen].kill()
        self.clients[chosen] = self.start_client()
        assert self.clients[chosen].stdout.readline() == "\n"

    def erase(self):
        """The tenant has blocks on the drives, and others that a client has only staged."""
        writing, staging = self.rng.sample(self.clients, 2)
        numbers = self.new_numbers(40)
        labels = {"tenant": f"t{numbers[0]}"}
        ask(writing, "pin", numbers[:8], labels)
        ask(staging, "stage", numbers[8:], labels)
        with self.maybe_paused(staging):
            result = self.store.purge(labels, erase=True)
        if result.unreached:
            eventually(lambda: not quarantined(self.path()))
            assert not self.store.purge(labels, erase=True).unreached
        ask(writing, "unpin")
        ask(staging, "flush")
        self.model.gone.update(numbers)
        starts = {block(key(number), SIZE)[:32] for number in numbers}
        for path in self.model.drives:
            data = log_file(path).read_bytes()
            assert starts.isdisjoint(data[at : at + 32] for at in range(0, len(data), 4 * KIB))

    def make_promises(self):
        """It also deletes the oldest kept blocks, so that all of them fit the smallest store."""
        model, client = self.model, self.rng.choice(self.clients)
        if ask(client, "pin", numbers := self.new_numbers(4)) & ask(client, "keep", numbers):
            model.kept.update(numbers)
        ask(client, "unpin")
        model.kept -= (victims := set(sorted(model.kept)[:-20]))
        if ask(self.rng.choice(self.clients), "delete", victims):
            model.gone |= victims
        team, limit_bytes = str(self.rng.randrange(10)), self.rng.randrange(MIB, 2 * MIB)
        self.store.set_quota({"team": team}, limit_bytes)
        model.quotas[team] = limit_bytes

    def wait_for_server(self):
        eventually(self.store._core.connector.live)

    def check(self):
        model, store = self.model, self.store
        self.wait_for_server()
        assert [client.poll() for client in self.clients] == [None] * len(self.clients)
        found = status(self.path())
        assert {each["path"] for each in found["drives"]} == set(map(str, model.drives))
        assert (found["stats"]["failed_drives"], found["stats"]["corrupt_blocks"]) == (0, 0)
        assert found["capacity_bytes"] == model.capacity_mib * MIB
        assert sum(map(disk_bytes, model.drives)) <= model.capacity_mib * MIB
        assert set(readable(store, model.kept | model.gone, SIZE)) == model.kept
        assert {each.labels["team"]: each.limit_bytes for each in store.quotas()} == model.quotas


STEPS = [
    *(Operator.resize, Operator.add_drive, Operator.remove_drive, Operator.erase),
    *(Operator.serve_with_stale_arguments, Operator.serve_for_a_while),
    *(Operator.kill_server, Operator.kill_client),
]


@pytest.mark.timeout(1200)
def test_store_matches_its_model_whatever_operators_do(tmp_path, request, capsys):
    seed = request.config.getoption("--crash-seed")
    rng, steps = random.Random(seed), STEPS * (12 if request.config.getoption("--long") else 1)
    with contextlib.ExitStack() as stack:
        operator = Operator(tmp_path, rng, stack, capsys)
        for number, step in enumerate(rng.sample(steps, len(steps))):
            try:
                operator.make_promises()
                step(operator)
                operator.check()
            except BaseException as error:
                error.add_note(f"--crash-seed {seed}, step {number}: {step.__name__}")
                raise
        assert operator.model.kept and operator.model.gone
        while operator.clients:
            (client := operator.clients.pop()).stdin.close()
            assert client.wait() == 0
        kill_server(operator.store)
        operator.check()
    assert_clean(*operator.model.drives)
