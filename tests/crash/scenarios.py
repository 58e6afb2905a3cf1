"""What the store is doing when the power goes. Each takes a new `Simulation`."""

from dataclasses import replace
from unittest import mock

from kvflash.log.layout import COMPRESSION_FEATURE, Geometry, Superblock, first_pages
from tests.crash.disk import PAGE, Folder, settled, synced
from tests.crash.tenants import TenantWorkload
from tests.crash.workload import check_fsck, payload, run_fsck
from tests.support import KIB, MIB, flip_bit, keys, log_file


def formatting(sim):
    """The second open goes on from a crash in the first, and must not build on sand."""
    sim.drives = sim.rng.choice(["a", "a", "ab"])
    sim.capacity = len(sim.drives) * MIB
    with sim.running("formatting"):
        pass
    sim.crash_at(sim.rng.choice([p for p in sim.check_points() if p.phase == "formatting"]))
    with sim.running("formatting") as load:
        load.put()
        load.flush()
        sim.mark()
    sim.check_points()


def compacting(sim, steps=50, **options):
    """Several lives, each from a crash in the last, with crashes in recovery between them."""
    options = options or sim.rng.choice(
        [{}, {"staging": 64 * KIB}, {"ram": 128 * KIB}, {"ram": 128 * KIB, "write_back": True}]
    )
    with sim.running("formatting", odds=0, **options) as load:
        sim.work(load, steps)
    for _ in range(4 if sim.dense else 1):
        with sim.running("recovering", odds=0.3 if sim.dense else 0.05, **options) as load:
            sim.work(load, steps)
            sim.mark()
        sim.crash_at(sim.rng.choice(sim.check_points()))
        with sim.running("recovering", **options):
            sim.odds = 0
        sim.crash_at(sim.rng.choice(sim.check_points()))


def compressing(sim):
    """The first life also has crashes around the superblock's new feature bit."""
    options = sim.rng.choice([{}, {"ram": 128 * KIB, "write_back": True}]) | {"compress": True}
    with sim.running("formatting", **options) as load:
        sim.work(load, 10)
        sim.mark()
    sim.check_points()
    compacting(sim, steps=70, **options)
    assert _is_compressed(sim)


def _is_compressed(sim):
    log = sim.image["a"].written["kvflash.log"].written
    copies = filter(None, map(Superblock.unpack, (log[:PAGE], log[-PAGE:])))
    return any(copy.features & COMPRESSION_FEATURE for copy in copies)


def long_directories(sim):
    """Segments as in a large store, where a directory has several pages."""
    plan, large = Geometry.plan, Geometry(100, 0)
    sim.capacity, sim.fill_share = 3 * MIB, None
    with mock.patch.object(Geometry, "plan", lambda capacity, like=None: plan(capacity, large)):
        compacting(sim, steps=200, sizes=(8,) * 30 + (4096, 9000))


def resizing_in_place(sim):
    sim.drives = sim.rng.choice(["a", "a", "ab"])
    sizes = sim.rng.sample([MIB, 3 * MIB // 2, 5 * MIB // 2], 2)
    _resize(sim, *(size * len(sim.drives) for size in sizes), odds=0.5)


def resizing_by_copy(sim):
    _resize(sim, *((MIB, 18 * MIB) if sim.seed % 2 else (10 * MIB, MIB)), odds=0.35)


def _resize(sim, old, new, odds):
    sim.capacity, sim.fill_share = old, 0.75  # A drive keeps the size of its segments.
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 40 * min(old // MIB, 4))
    sim.capacity = new
    with sim.running("growing" if new > old else "shrinking", odds, resize=True) as load:
        sim.odds = 0.1
        sim.work(load, 10)
        sim.mark()
    sim.check_points()


def drive_away(sim):
    """A drive misses deletions and returns. Every crash is followed by an open with all drives."""
    sim.drives = sim.rng.choice(["ab", "abc"])
    sim.capacity = len(sim.drives) * 5 * MIB // 4
    with sim.running("formatting", odds=0.03) as load:
        sim.work(load, 70)
    sim.check_points()
    known = list(sim.ledger.flushed)
    sim.ledger.hot.clear()
    with sim.running("a drive is away", odds=0.3, drives=sim.drives[:-1]) as load:
        load.delete(set(sim.rng.sample(known, len(known) // 3)))
        load.flush()
        sim.mark()
        sim.work(load, 10)
    sim.check_points()
    with sim.running("a drive returns", odds=0.6):
        sim.mark()
    sim.check_points()


def deleting_with_a_drive_away(sim):
    """Every step of logging deletions, and of applying them. The drive keeps its other blocks."""
    sim.drives = "abc" if sim.seed % 2 else "ab"
    sim.capacity, sim.fill_share = len(sim.drives) * 2 * MIB, None
    with sim.running("formatting", odds=0) as load:
        for _ in range(12):
            load.put()
            load.flush()
    sim.ledger.hot.clear()
    before = sim.ledger.flushed.copy()
    doomed = sim.rng.sample(sorted(before), len(before) // 2)
    with sim.running("a drive is away", odds=0, drives=sim.drives[:-1]) as load:
        away = {n: serial for n, serial in before.items() if n not in sim.ledger.flushed}
        for half in (doomed[::2], doomed[1::2]):  # The second joins the first one's entry.
            sim.odds = 0.5
            load.delete(set(half))
            load.flush()
            sim.mark()
            sim.odds = 0
            for _ in range(3):  # Some of these put a deleted key again.
                load.put()
            load.flush()
    spared = {n: serial for n, serial in away.items() if n not in doomed}
    assert spared
    for ledger in (sim.ledger, *(point.ledger for point in sim.points)):
        ledger.flushed |= spared
    sim.check_points()
    with sim.running("a drive returns", odds=0.4):
        sim.mark()
        sim.odds = 0
    sim.check_points()


def deleting_on_several_drives(sim):
    """No crash while the revisions advance makes a drive look like an old copy of itself."""
    sim.drives, sim.capacity, sim.fill_share = "ab", 2 * MIB, None
    with sim.running("formatting", odds=0) as load:
        for _ in range(6):
            load.put()
            load.flush()
        sim.phase, sim.odds = "deleting", 1
        load.delete()
        load.flush()
        sim.odds = 0
    sim.check_points()


def serving_tenants(sim):
    """Labels, purges, quotas and kept blocks, under compaction."""
    _with_tenants(sim, sim.rng.choice(["a", "a", "ab"]))
    options = sim.rng.choice([{}, {"ram": 128 * KIB}, {"ram": 128 * KIB, "write_back": True}])
    with sim.running("formatting", odds=0, **options) as load:
        sim.work(load, 80 * len(sim.drives))
    with sim.running("opening", odds=0.5 if sim.dense else 0.15, **options) as load:
        sim.work(load, 40)
        sim.odds = 1
        load.set_quota()
        load.keep()
        sim.mark()
    sim.check_points(_check_twice(sim))


def purging(sim):
    """Every step of a purge, and of the open that finishes it."""
    _with_tenants(sim, "ab" if sim.seed % 2 else "a")
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 80 * len(sim.drives))
        sim.phase, sim.odds = "purging", 1
        load.purge(erase=sim.seed % 3 != 2)
        sim.mark()
        sim.odds = 0
    points = [point for point in sim.check_points(_check_twice(sim)) if point.ledger.purging]
    sim.crash_at(points[len(points) // 3])
    with sim.running("finishing a purge"):
        sim.odds = 0
    sim.check_points()


def purging_with_a_drive_away(sim):
    """The drive applies the purge and the quota on its return, and keeps the other blocks."""
    _with_tenants(sim, sim.rng.choice(["ab", "abc"]))
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 60)
    sim.ledger.hot.clear()
    before = sim.ledger.flushed.copy()
    with sim.running("a drive is away", odds=0, drives=sim.drives[:-1]) as load:
        away = {n: serial for n, serial in before.items() if n not in sim.ledger.flushed}
        sim.odds = 0.4
        tenant = load.purge(erase=True)
        load.set_quota()
        load.keep(tenant)  # The purge is not applied a second time.
        sim.mark()
        sim.odds = 0
    tags = sim.ledger.tags
    spared = {n: s for n, s in away.items() if s not in tags or tags[s][1]["tenant"] != tenant}
    for ledger in (sim.ledger, *(point.ledger for point in sim.points)):
        ledger.flushed |= spared
    sim.check_points()
    with sim.running("a drive returns", odds=0.5):
        sim.mark()
        sim.odds = 0
    sim.check_points()


def resizing_with_tenants(sim):
    _with_tenants(sim, "a")
    old, new = [(MIB, 2 * MIB), (5 * MIB // 2, 3 * MIB // 2), (10 * MIB, 2 * MIB)][sim.seed % 3]
    sim.capacity = old
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 120)
    sim.capacity = new
    sim.ledger.hot.clear()  # Pins end with their process, so only kept blocks are sure to stay.
    with sim.running("growing" if new > old else "shrinking", 0.2, resize=True) as load:
        sim.odds = 0
        load.purge(erase=True)
        sim.mark()
    sim.check_points()


def upgrading(sim):
    """A store of format 1 is opened and labelled, which moves none of its payload."""
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 12)
    ledger, log = sim.ledger, log_file(sim.paths()[0])
    before = as_format_1(log.read_bytes())
    files = {log.name: settled(before)}
    sim.image = {"a": Folder(files, files)}
    blocks = [payload(n, s, ledger.sizes[s]) for n, s in ledger.flushed.items()]
    places = {head: before.index(head) for head in (b[:PAGE] for b in blocks) if len(head) > 8}
    assert places and _versions(before) == {1}
    _with_tenants(sim, "a")
    with sim.running("upgrading") as load:
        sim.phase = "upgrading"
        (load.put_labelled, load.set_quota, load.keep, load.purge)[sim.seed % 4]()
        load.keep()
        sim.mark()
        sim.odds = 0
    after = log.read_bytes()
    assert _versions(after) == {3}
    assert all(after.index(head) == after.rindex(head) == at for head, at in places.items())

    def check(point, paths):
        data = log_file(paths[0]).read_bytes()
        pages = (data[at : at + PAGE] for at in range(0, len(data), PAGE))
        if any(page[4:8] == b"KVFD" and page[40] for page in pages):
            assert _versions(data) == {3}, "format 1 has no tags, so these pages would be lost"
        sim.check(point, paths)

    sim.check_points(check)


def as_format_1(data):
    """Of a log whose blocks have no tags. Only its superblocks differ between the formats."""
    page = replace(Superblock.unpack(data[:PAGE]), features=0).pack()
    return page + data[PAGE:-PAGE] + page


def _with_tenants(sim, drives):
    sim.drives, sim.capacity = drives, len(drives) * MIB
    sim.load_type, sim.fill_share = TenantWorkload, None


def _check_twice(sim):
    """fsck runs after the open too."""

    def check(point, paths):
        sim.check(point, paths)
        check_fsck(paths)

    return check


def _versions(data):
    """Of the superblock copies that are valid."""
    return {page[4] for page in (data[:PAGE], data[-PAGE:]) if Superblock.unpack(page)}


def repairing(sim):
    """fsck drops one damaged block and mends directories. A second run finishes the job."""
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 60)
    ledger = sim.ledger
    with sim.powered("damaging", odds=0):
        log = log_file(sim.paths()[0])
        victim = sim.rng.choice(sorted(ledger.flushed))
        serial = ledger.flushed.pop(victim)
        start, data = payload(victim, serial, ledger.sizes[serial])[:64], log.read_bytes()
        for offset in range(0, len(data), PAGE):
            if data.startswith(start, offset):
                flip_bit(log, offset)
        _damage_one_copy(sim.rng, log)
    sim.image = synced(sim.image)
    with sim.powered("repairing"):
        assert run_fsck(sim.paths(), "--repair")[0] == 1
        sim.mark()

    def check(point, paths):
        assert run_fsck(paths, "--repair")[0] in (0, 1)
        sim.check(point, paths)

    sim.check_points(check)


def damage_after_flush(sim):
    """Once a flush has returned, either copy of any page is enough."""
    with sim.running("formatting", odds=0) as load:
        for _ in range(6):
            sim.work(load, 8)
            load.delete()
            load.flush()
            sim.phase = "one copy is damaged"
            sim.mark()
    _check_with_damage(sim)


def damage_with_a_drive_away(sim):
    """Either superblock copy is enough to tell that the other drive is to be wiped."""
    sim.drives, sim.capacity = "ab", 2 * MIB
    with sim.running("formatting", odds=0) as load:
        sim.work(load, 12)
    known = set(sim.ledger.flushed)
    sim.ledger.hot.clear()
    with sim.running("a drive is away", odds=0, drives="a") as load:
        load.store.delete(keys(10_000, 12_000))  # More than the log of deletions holds.
        load.delete(known)
        load.flush()
        sim.phase = "one copy is damaged"
        sim.mark()
    _check_with_damage(sim)


def _check_with_damage(sim):
    def check(point, paths):
        _damage_one_copy(sim.rng, log_file(paths[0]))
        sim.check_opening(point, paths)
        check_fsck(paths)

    sim.check_points(check)


def _damage_one_copy(rng, log):
    """Of the superblock, and of each segment's first directory page."""
    geometry = Superblock.unpack(log.read_bytes()[:PAGE]).geometry
    pairs = geometry.pair_offsets(first_pages(0, geometry.segment_count)).tolist()
    for copies in [(0, geometry.file_bytes - PAGE), *((pair, pair + PAGE) for pair in pairs)]:
        flip_bit(log, rng.choice(copies) + rng.randrange(PAGE))
