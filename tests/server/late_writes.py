"""A client that stops in mid-write, and the checks that its late write has harmed nothing."""

import contextlib
import itertools
import signal

import kvflash
from tests.server.rig import client_process, is_stopped
from tests.support import KIB, blocks, eventually, keys, readable

SIZE = 64 * KIB
# It stops with its places in hand. When it goes on, its write wins the race with the thread that
# closes the drives of a connection that has ended.
STOPS_BEFORE_WRITING = """
    import signal, threading
    store = kvflash.open_sync(sys.argv[1], shared=True, deadline_s=20)
    link = store._core.connector.link
    chain, close, written = keys(900_000, 900_000 + int(sys.argv[2])), link.close, threading.Event()

    class Channel:
        def __getattr__(self, name, channel=link.channel):
            return getattr(channel, name)

        def write(self, *arguments, write=link.channel.write):
            os.kill(os.getpid(), signal.SIGSTOP)
            return write(*arguments)

        def request(self, code, *arguments, request=link.channel.request):
            if code == kvflash.server.protocol.Op.PUBLISH:
                written.set()
            return request(code, *arguments)

    link.channel, link.close = Channel(), lambda: (written.wait(), close())
    with store, store.pin(keys(2)):
        statuses = store.put(chain, blocks(chain, 64 * KIB))
        assert written.is_set() and {status.value for status in statuses} == {"stored"}
        assert store.get(chain) == blocks(chain, 64 * KIB)
"""


@contextlib.contextmanager
def stopped_in_mid_write(path, count=16):
    with client_process(STOPS_BEFORE_WRITING, path, count) as client:
        eventually(lambda: is_stopped(client.pid))
        yield client


def overfill(store, first=0, times=3):
    """Gives the numbers of the blocks."""
    numbers = range(first, first + times * store.stats().capacity_bytes // SIZE)
    for start in numbers[::16]:
        chain = keys(start, start + 16)
        assert set(store.put(chain, blocks(chain, SIZE))) == {kvflash.PutStatus.STORED}
    store.flush()
    return numbers


def assert_intact(store, numbers):
    """Every block that the index has can be read."""
    sizes = store.sizes(keys(numbers.start, numbers.stop))
    listed = list(itertools.compress(numbers, sizes))
    assert len(listed) * SIZE > store.stats().capacity_bytes / 3
    assert (readable(store, numbers), store.stats().corrupt_blocks) == (listed, 0)


def go_on(client):
    client.send_signal(signal.SIGCONT)
    assert client.wait() == 0
