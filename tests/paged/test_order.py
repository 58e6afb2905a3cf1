import copy
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvflash
from kvflash.paged.order import Request, order_requests

SPACE = kvflash.Namespace("model", "float32", 1)
TOTAL = 16
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def chain(text):
    """A block for each letter."""
    return SPACE.keys(list(text.encode()))


def request(text, more=1, arrived_s=0.0):
    return Request(chain(text), len(text) + more, arrived_s)


def order(waiting, **options):
    return order_requests(waiting, **{"total_blocks": 99, "free_blocks": 99, "now_s": 0} | options)


def pages_of(requests):
    shared = {key for r in requests for key in r.keys}
    return len(shared) + sum(r.blocks - len(r.keys) for r in requests)


def leading(keys, present):
    return next((n for n, key in enumerate(keys) if key not in present), len(keys))


texts = st.text("ab", max_size=6)
requests = st.builds(request, texts, st.integers(1, 6), st.integers(-12, 0))
tiers = st.lists(st.tuples(texts, st.integers(0, 2)), max_size=4).map(
    lambda chains: {key for text, lost in chains for key in chain(text)[lost:]}
)


@st.composite
def scenes(draw):
    running = draw(st.lists(requests, max_size=2).filter(lambda r: pages_of(r) <= TOTAL))
    return {
        "waiting": draw(st.lists(requests, max_size=8)),
        "total_blocks": TOTAL,
        "free_blocks": TOTAL - pages_of(running),
        "running": running,
        "pooled": draw(tiers),
        "stored": draw(tiers),
        "now_s": 0,
        "max_requests": draw(st.none() | st.integers(1, 5)),
        "prefetch_blocks": draw(st.integers(0, 9)),
    }


def batch_of(scene, places):
    return scene["running"] + [scene["waiting"][place] for place in places]


@quick
@given(scenes())
def test_admitted_requests_fit_and_the_arguments_are_unchanged(scene):
    before = copy.deepcopy(scene)
    admitted = order_requests(**scene).admitted
    batch = batch_of(scene, admitted)
    assert pages_of(batch) <= TOTAL
    assert len(set(admitted)) == len(admitted)
    assert not admitted or len(batch) <= (scene["max_requests"] or math.inf)
    assert scene == before


@quick
@given(scenes())
def test_no_request_that_fits_is_left_waiting_unless_one_is_overdue(scene):
    admitted = order_requests(**scene | {"patience_s": math.inf, "max_requests": None}).admitted
    for place in set(range(len(scene["waiting"]))) - set(admitted):
        assert pages_of(batch_of(scene, [*admitted, place])) > TOTAL


@quick
@given(scenes())
def test_each_choice_has_the_longest_reusable_prefix_of_those_that_fit(scene):
    admitted = order_requests(**scene | {"patience_s": math.inf}).admitted
    for step, chosen in enumerate(admitted):
        batch = batch_of(scene, admitted[:step])
        present = {key for r in batch for key in r.keys} | scene["pooled"] | scene["stored"]
        reusable = {
            place: leading(r.keys, present)
            for place, r in enumerate(scene["waiting"])
            if place not in admitted[:step] and pages_of([*batch, r]) <= TOTAL
        }
        assert reusable[chosen] == max(reusable.values())


@quick
@given(st.lists(requests, min_size=1, max_size=5), st.lists(st.integers(1, 3), min_size=1))
def test_none_starves_behind_an_endless_stream_of_small_cached_requests(first, durations):
    waiting, running, patience_s = list(first), [], 5
    for now_s in range(patience_s + 3 * (len(first) + 1)):
        running = [(end_s, r) for end_s, r in running if end_s > now_s]
        waiting += [request("c" * 7, arrived_s=now_s + 0.5) for _ in range(4)]
        held = [r for _, r in running]
        admitted = order_requests(
            waiting,
            total_blocks=TOTAL,
            free_blocks=TOTAL - pages_of(held),
            running=held,
            stored=chain("c" * 7),
            now_s=now_s + 0.5,
            patience_s=patience_s,
        ).admitted
        running += [(now_s + durations[(now_s + p) % len(durations)], waiting[p]) for p in admitted]
        waiting = [r for place, r in enumerate(waiting) if place not in admitted]
    assert not [r for r in waiting if r in first]


@quick
@given(scenes())
def test_prefetch_names_once_what_only_the_store_has_and_a_request_can_reach(scene):
    everything = order_requests(**scene | {"prefetch_blocks": 99})
    held = {key for r in scene["running"] for key in r.keys}
    in_batch = {key for r in batch_of(scene, everything.admitted) for key in r.keys}

    def reachable(present):
        present = present | scene["pooled"] | scene["stored"]
        return {key for r in scene["waiting"] for key in r.keys[: leading(r.keys, present)]}

    only_stored, named = scene["stored"] - scene["pooled"] - held, set(everything.prefetch)
    assert len(named) == len(everything.prefetch)
    assert reachable(held) & only_stored <= named <= reachable(in_batch) & only_stored
    assert order_requests(**scene).prefetch == everything.prefetch[: scene["prefetch_blocks"]]


def test_prefetch_follows_the_line_past_the_admitted():
    waiting = [request("cc"), request("aaaa"), request("bbb")]
    stored = {*chain("aaaa"), *chain("bbb"), *chain("cc")}
    found = order(waiting, free_blocks=5, pooled=chain("a"), stored=stored, prefetch_blocks=7)
    assert found.admitted == [1]
    assert found.prefetch == chain("aaaa")[1:] + chain("bbb") + chain("c")


def test_running_beats_pooled_beats_stored_beats_recompute():
    waiting = [request(letter * 3) for letter in "abcd"]
    found = order(waiting, stored=chain("bbb"), pooled=chain("ccc"), running=[request("ddd")])
    assert found.admitted == [3, 2, 1, 0]


def test_requests_with_one_prefix_go_together_and_pay_for_it_once():
    waiting = [request("aaaax"), request("bbbbx"), request("aaaay"), request("aaaaz")]
    assert order(waiting, free_blocks=12).admitted == [0, 2, 3]


@quick
@given(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_with_nothing_cached_the_nearest_length_joins(blocks, lengths):
    waiting = [Request([], length) for length in lengths]
    (chosen,) = order(waiting, running=[Request([], blocks)], max_requests=2).admitted
    assert abs(lengths[chosen] - blocks) == min(abs(length - blocks) for length in lengths)


def test_nothing_passes_an_overdue_request():
    waiting = [request("a", arrived_s=5), request("bbbbb", arrived_s=0)]
    options = {"free_blocks": 4, "stored": chain("a")}
    assert order(waiting, now_s=9.9, **options).admitted == [0]
    assert order(waiting, now_s=10, **options).admitted == []
    assert order(waiting, now_s=10, stored=chain("a")).admitted == [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_blocks": 3, "free_blocks": 3}, "request 0 needs 4 blocks but the pool has 3"),
        ({"free_blocks": 100}, "free_blocks"),
        ({"free_blocks": -1}, "free_blocks"),
        ({"patience_s": math.nan}, "patience_s"),
        ({"max_requests": 0}, "max_requests"),
        ({"prefetch_blocks": -1}, "prefetch_blocks"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        order([request("aaa")], **options)


def test_request_with_more_keys_than_pages_is_refused():
    with pytest.raises(ValueError, match="its 3 keys"):
        Request(chain("aaa"), 2)
