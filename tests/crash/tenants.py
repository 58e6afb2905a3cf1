"""A load with labels, names, purges, quotas and kept blocks, and the checks of their promises."""

from collections import Counter

import kvflash
from tests.crash.disk import PAGE
from tests.crash.workload import Workload, cached_key, payload
from tests.support import KIB, log_file

PURGED_TENANTS = ("acme", "zen")
LIMITED = {"tenant": "limited"}
# The long texts give a directory several pages.
_MODELS = ("small", "small", "long" * 120)
_NAME_PREFIXES = (b"", b"", b"engine/" * 10, b"long" * 200)


class TenantWorkload(Workload):
    def step(self):
        actions = (super().step, self.put_labelled, self.keep, self.set_quota, self.purge)
        self.rng.choices(actions, (8, 12, 2, 2, 1))[0]()

    def put_labelled(self, tenant=None):
        """Gives the number of the block, if it was stored."""
        rng, ledger = self.rng, self.ledger
        serial = len(ledger.sizes)
        number = self._spare.pop() if self._spare and rng.random() < 0.5 else serial
        tenant = tenant or rng.choice([*PURGED_TENANTS, LIMITED["tenant"]])
        labels = {"model": rng.choice(_MODELS), "tenant": tenant}
        name = rng.choice(_NAME_PREFIXES) + b"%d" % serial
        ledger.tags[serial] = number, labels, name
        ledger.sizes.append(rng.choice(self._sizes))
        block = payload(number, serial, ledger.sizes[serial])
        put = self.store.submit_put([cached_key(number)], [block], labels=labels, names=[name])
        if put.result() != [kvflash.PutStatus.STORED]:
            return None
        self._unflushed[number] = serial
        return number

    def keep(self, tenant=None):
        ledger = self.ledger
        here = [n for n in sorted(ledger.kept) if cached_key(n) in self.store]
        if len(here) > 3 and not tenant:
            number = self.rng.choice(here)
            ledger.unsure_kept[number] = ledger.kept.pop(number)
            self.store.keep([cached_key(number)], 0)
            del ledger.unsure_kept[number]
        elif (number := self.put_labelled(tenant or self.rng.choice(PURGED_TENANTS))) is not None:
            ledger.unsure_kept[number] = self._unflushed[number]
            self.store.keep([cached_key(number)], "1d")
            ledger.kept[number] = ledger.unsure_kept[number]
            del ledger.unsure_kept[number]

    def delete(self, numbers=None):
        """Not of kept blocks, which tell whether a purge has begun."""
        if numbers is None:
            known = [*self.ledger.flushed, *self._unflushed][-40:]
            numbers = set(self.rng.sample(known, min(len(known), 2)))
        super().delete(numbers - self.ledger.kept.keys())

    def set_quota(self):
        limit = self.rng.choice([None, 40 * KIB, 100 * KIB, 200 * KIB])
        self.ledger.limits |= {limit}
        self.store.set_quota(LIMITED, limit)
        self.ledger.limits = frozenset([limit])

    def purge(self, erase=None):
        ledger, tenant = self.ledger, self.rng.choice(PURGED_TENANTS)
        erase = self.rng.random() < 0.5 if erase is None else erase
        for _ in range(2):
            self.keep(tenant)
        for promised in (ledger.flushed, self._unflushed):
            for number in _of_tenant(ledger, promised, tenant):
                del promised[number]
        ledger.purging = tenant, erase, len(ledger.sizes)
        result = self.store.purge({"tenant": tenant}, erase=erase)
        ledger.purges += ((*ledger.purging, not result.unreached),)
        ledger.kept = _without_tenant(ledger, ledger.kept, tenant)
        ledger.purging = None
        return tenant


def check_before_opening(paths, ledger):
    """An erasure that has returned does not wait for an open, but on a drive that was away."""
    _check_erased(paths, ledger, [each[:3] for each in ledger.purges if each[3]])


def check_tenants(store, paths, ledger):
    store.flush()  # Then no block is evicted between the checks.
    numbers = range(len(ledger.sizes))
    views = zip(numbers, store.get(map(cached_key, numbers)), strict=True)
    present = {number: int.from_bytes(view[:8]) for number, view in views if view is not None}
    kept, purges = ledger.kept, [each[:3] for each in ledger.purges]
    if ledger.purging:
        tenant = ledger.purging[0]
        if not present.keys() >= _of_tenant(ledger, kept, tenant):
            kept = _without_tenant(ledger, kept, tenant)
            purges.append(ledger.purging)
    for tenant, _, end in purges:
        back = [n for n in _of_tenant(ledger, present, tenant) if present[n] < end]
        assert not back, f"purged blocks are there: {back}"
    _check_erased(paths, ledger, purges)
    _check_tags(store, ledger, present)
    assert kept.items() <= present.items(), "kept blocks are lost"
    least, unsure = (
        sum(-(-ledger.sizes[serial] // PAGE) * PAGE for serial in each.values())
        for each in (kept, ledger.unsure_kept)
    )
    assert least <= store.stats().pinned_bytes <= least + unsure, "other blocks are kept"
    quotas = store.quotas()
    assert all(q.labels == LIMITED and q.used_bytes <= q.limit_bytes for q in quotas), quotas
    assert (quotas[0].limit_bytes if quotas else None) in ledger.limits, "the quota is another"


def _check_tags(store, ledger, present):
    blocks, stored_bytes, names = Counter(), Counter(), {}
    for number, serial in present.items():
        _, labels, names[cached_key(number)] = ledger.tags.get(serial, (number, {}, b""))
        blocks[frozenset(labels.items())] += 1
        stored_bytes[frozenset(labels.items())] += ledger.sizes[serial]
    usage = {frozenset(row.labels.items()): (row.blocks, row.stored_bytes) for row in store.usage()}
    assert usage == {each: (blocks[each], stored_bytes[each]) for each in blocks}, "other labels"
    events = store.watch()
    assert names == {each.key: each.name for step in iter(events.take, []) for each in step}


def _check_erased(paths, ledger, purges):
    ends = {tenant: end for tenant, erase, end in purges if erase}
    if not ends:
        return
    raw = b"".join(log_file(path).read_bytes() for path in paths)
    starts = {raw[at : at + 16] for at in range(0, len(raw), PAGE)}
    for serial, (number, labels, _) in ledger.tags.copy().items():
        if serial < ends.get(labels["tenant"], 0):
            block = payload(number, serial, ledger.sizes[serial])
            # A shorter piece may equal one of another block, or zeros.
            pieces = {block[at : at + 16] for at in range(0, len(block) - 15, PAGE)}
            assert not pieces & starts, f"erased block {number} is in a file"


def _of_tenant(ledger, serials, tenant):
    tagged = ((n, ledger.tags[serial]) for n, serial in serials.items() if serial in ledger.tags)
    return {number for number, (_, labels, _) in tagged if labels["tenant"] == tenant}


def _without_tenant(ledger, serials, tenant):
    return {n: serials[n] for n in serials.keys() - _of_tenant(ledger, serials, tenant)}
