"""How a client reaches its node's store: joined, through the actor, or from another process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from tests.cluster.rig import PATIENT_S, fresh
from tests.cluster.three_nodes.support import (
    DUPLICATE,
    NAME,
    SIZE,
    STORED,
    folder_of,
    pinned_on_nodes,
    put,
    spread,
)
from tests.support import block, blocks, eventually, run_python


def test_chain_on_the_own_node_needs_no_ray(rig, client, monkeypatch):
    from kvflash.cluster.links import Link

    chain, asked, send, buffer = fresh(3), [], Link.send, bytearray(SIZE)
    expected = blocks(chain, SIZE)

    def noting(link, method, *arguments, **options):
        if not threading.current_thread().name.startswith("kvflash-store"):  # Housekeeping.
            asked.append(method)
        return send(link, method, *arguments, **options)

    monkeypatch.setattr(Link, "send", noting)
    assert put(client, chain[:2]) == [STORED] * 2
    assert client.put_nowait(chain, expected) == [DUPLICATE, DUPLICATE, STORED]
    assert put(client, chain) == [DUPLICATE] * 3
    client.flush()
    assert client.get(chain) == client.get_prefix(chain) == expected
    with client.submit_lease(chain).result() as lease:
        assert (lease.sizes, client.match(chain)) == ([SIZE] * 3, 3)
        assert client.submit_get_into(chain, [None, None, buffer]).result() == [False, False, True]
    assert (buffer, asked) == (expected[2], ["sizes"] * 2)  # The first put, to each peer.


def test_other_processes_of_the_host_share_the_nodes_store(rig, client):
    ours, theirs = fresh(1), fresh(1)
    put(client, ours)
    with kvflash.open_sync(folder_of(rig, 0), shared=True) as engine:
        assert engine.get(ours) == blocks(ours, SIZE)
        put(engine, theirs)
    assert rig.on(1, NAME, lambda there: bytes(there.get(theirs)[0])) == block(theirs[0], SIZE)


def test_client_that_cannot_join_its_nodes_store_goes_through_the_actor(rig, outsider, client):
    chain, buffer = [*spread(rig, outsider), *fresh(3)], bytearray(SIZE)
    expected = blocks(chain, SIZE)
    assert outsider.put_nowait(chain[:7], expected[5:7], 5) == [STORED] * 2
    statuses = outsider.submit_put(chain, [expected[7], None], 7, names=[b"a", b"b"]).result()
    assert (statuses, put(outsider, chain)) == ([STORED, DUPLICATE], [DUPLICATE] * 8 + [STORED])
    outsider.flush()
    assert outsider.get(chain) == client.get(chain) == expected
    assert (outsider.get_into(chain[2:3], [buffer]), buffer) == ([True], expected[2])
    assert outsider.locate(chain) == {rig.id(0): 5, rig.id(2): 3, rig.id(1): 2}
    assert len(outsider) == len(client)
    with outsider.submit_lease(chain).result() as lease:
        assert lease.sizes == [SIZE] * 9
    eventually(lambda: pinned_on_nodes(rig) == [0, 0, 0])


def test_failing_housekeeping_step_does_not_stop_the_others(rig, client, monkeypatch):
    ticked = threading.Event()
    monkeypatch.setattr(client._core._pins, "tick", lambda: 1 / 0)
    monkeypatch.setattr(client._core._cluster, "tick", ticked.set)
    assert ticked.wait(PATIENT_S)


def test_prefix_computed_on_one_node_is_restored_on_another(rig, client):
    pytest.importorskip("transformers")

    def generate(store):
        import transformers

        from kvflash.adapters.transformers import CachedModel

        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        text = "The quick brown fox jumps over the lazy dog. " * 7
        inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        model = CachedModel(transformers.AutoModelForCausalLM.from_pretrained(name), store)
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(**inputs, max_new_tokens=4, **options)
        logits = [each.float().numpy().tobytes() for each in output.logits]
        return model.report.cached_tokens, output.sequences.tolist(), logits

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(rig.on, 1, NAME, generate)
        import kvflash.adapters.transformers  # noqa: F401  (It takes seconds, so do it meanwhile.)
    cached, *computed = first.result()
    hits = rig.stats(1, NAME).flash_hits
    assert (cached, generate(client)) == (0, (64, *computed))
    assert rig.stats(1, NAME).flash_hits == hits + 2


def test_process_joins_by_itself_from_a_thread_and_its_exit_flushes(rig, client):
    chain = fresh(2)
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from kvflash.adapters.ray import connect_sync
        client = ThreadPoolExecutor().submit(connect_sync, sys.argv[1], deadline_s=30).result()
        chain = list(map(bytes.fromhex, sys.argv[2:]))
        if not os.fork():
            with pytest.raises(kvflash.Error, match="fork"):
                connect_sync(sys.argv[1])
            os._exit(0)
        assert os.wait()[1] == 0
        client.put_nowait(chain, blocks(chain, 1000))
    """
    run_python(source, NAME, *(key.hex() for key in chain))
    assert client.get(chain) == blocks(chain, 1000)
