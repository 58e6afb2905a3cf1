"""What the policy remembers: chains as a forest of runs, so that most work is per run.

Each known key is in one run. Its parent is the key before it there, or the run's `parent`.
No key is its own ancestor, so while any run is held, one is a leaf.
"""

import heapq
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sortedcontainers import SortedList

LONGEST_RUN = 256
"""Bounds the cost of finding a key in its run, and of a split."""


class Request(NamedTuple):
    length: int
    turn: int
    last_key: bytes


@dataclass(slots=True, eq=False)
class Run:
    """Neighbours in a chain that have the same history."""

    keys: list[bytes]
    parent: bytes | None
    held: bool
    """In the tier. Otherwise it is a ghost: only its keys are remembered."""
    group: int
    """The class of its blocks."""
    since: float
    """When it got that class."""
    weight: float = 0.0
    """What each key counts in the statistics."""
    uses: int = 0
    request: Request | None = None
    """The last that put it."""
    read: bool = False
    """Since it was last put."""
    putting: bool = False
    """Its put has been counted, and has yet to end."""
    serial: int = 0


_Leaf = tuple[float, int, Run]  # Since, serial and the run: the oldest sorts first.
_Candidate = tuple[float, float, int, Run, Iterator["_Candidate"] | None]
Score = Callable[[int, float], float]


class Forest:
    """To change a run's `parent`, `held`, `group` or `since`: `unlink`, change it, `link`."""

    def __init__(self) -> None:
        self.held_count = 0
        self.runs: dict[bytes, Run] = {}
        self._held_children: dict[bytes, int] = {}
        self._leaves: defaultdict[int, SortedList[_Leaf]] = defaultdict(SortedList)
        self._ghosts: OrderedDict[Run, None] = OrderedDict()
        self._serials = itertools.count()

    def add(self, run: Run) -> None:
        """Its keys must be unknown, or in runs that are unlinked for good."""
        run.serial = next(self._serials)
        self.runs.update(dict.fromkeys(run.keys, run))
        self.link(run)

    def prepend(self, run: Run, key: bytes) -> None:
        """Adds an unknown key to a held run that has no parent."""
        run.keys.insert(0, key)
        self.runs[key] = run
        self.held_count += 1

    def link(self, run: Run) -> None:
        if not run.held:
            self._ghosts[run] = None
            return
        self.held_count += len(run.keys)
        if run.keys[-1] not in self._held_children:
            self._leaves[run.group].add((run.since, run.serial, run))
        if (parent := run.parent) is not None:
            count = self._held_children[parent] = self._held_children.get(parent, 0) + 1
            if count == 1 and (parent_run := self._ending_in(parent)):
                self._leaves[parent_run.group].discard(
                    (parent_run.since, parent_run.serial, parent_run)
                )

    def unlink(self, run: Run) -> None:
        """Takes it out of the leaves, the ghosts and the counts. Its keys stay known."""
        if not run.held:
            del self._ghosts[run]
            return
        self.held_count -= len(run.keys)
        if run.keys[-1] not in self._held_children:
            self._leaves[run.group].discard((run.since, run.serial, run))
        if (parent := run.parent) is not None:
            if count := self._held_children.pop(parent) - 1:
                self._held_children[parent] = count
            elif parent_run := self._ending_in(parent):
                self._leaves[parent_run.group].add(
                    (parent_run.since, parent_run.serial, parent_run)
                )

    def reclassify(self, run: Run, group: int, since: float) -> None:
        if run.held and run.keys[-1] not in self._held_children:
            self._leaves[run.group].remove((run.since, run.serial, run))
            self._leaves[group].add((since, run.serial, run))
        run.group, run.since = group, since

    def partition(self, keys: list[bytes]) -> list[Run | list[bytes]]:
        """Splits runs until these distinct keys are whole runs, and lists of unknown keys."""
        pieces: list[Run | list[bytes]] = []
        start = 0
        while start < len(keys):
            run = self.runs.get(keys[start])
            if run is None:
                unknown = keys[start : start + LONGEST_RUN]
                unknown = list(itertools.takewhile(lambda key: key not in self.runs, unknown))
                pieces.append(unknown)
                start += len(unknown)
                continue
            if offset := run.keys.index(keys[start]):
                run = self._split(run, offset)
            asked = keys[start : start + len(run.keys)]
            if asked != run.keys:
                differs = map(bytes.__ne__, asked, run.keys)
                self._split(run, next(itertools.compress(itertools.count(), differs), len(asked)))
            pieces.append(run)
            start += len(run.keys)
        return pieces

    def forget_ghost(self) -> Run:
        """Forgets the run that has been out of the tier, and unused, for longest."""
        run, _ = self._ghosts.popitem(last=False)
        for key in run.keys:
            del self.runs[key]
        return run

    def worst(self, count: int, score: Score) -> list[bytes]:
        """Up to `count` held keys, the lowest score first, and none before its children."""
        queues = (_worst_first(leaves, score) for leaves in self._leaves.values() if leaves)
        heap: list[_Candidate] = [(*next(queue)[:4], queue) for queue in queues]
        return self._pop_victims(heap, count, score)

    def _pop_victims(self, heap: list[_Candidate], count: int, score: Score) -> list[bytes]:
        """Changes nothing, since the tier may take less than it is offered."""
        heapq.heapify(heap)
        victims: list[bytes] = []
        children = self._held_children
        gone_children: dict[bytes, int] = {}
        lengths: dict[Run, int] = {}
        while heap and len(victims) < count:
            *_, run, queue = heapq.heappop(heap)
            if queue and (following := next(queue, None)):
                heapq.heappush(heap, (*following[:4], queue))
            length = lengths.get(run, len(run.keys))
            while length and len(victims) < count:
                key = run.keys[length - 1]
                if key in children and children[key] > gone_children.get(key, 0):
                    break
                victims.append(key)
                length -= 1
            lengths[run] = length
            if length or (parent := run.parent) is None:
                continue
            gone_children[parent] = gone_children.get(parent, 0) + 1
            parent_run = self.runs.get(parent)
            if not (parent_run and parent_run.held) or gone_children[parent] < children[parent]:
                continue
            if parent_run.keys[lengths.get(parent_run, 0) - 1] == parent:
                worth = score(parent_run.group, parent_run.since)
                heapq.heappush(heap, (worth, parent_run.since, parent_run.serial, parent_run, None))
        return victims

    def _ending_in(self, key: bytes) -> Run | None:
        run = self.runs.get(key)
        return run if run and run.held and run.keys[-1] == key else None

    def _split(self, run: Run, offset: int) -> Run:
        """Moves the keys from `offset` on to a new run."""
        keys = run.keys
        tail = Run(
            keys[offset:],
            keys[offset - 1],
            run.held,
            run.group,
            run.since,
            run.weight,
            run.uses,
            run.request,
            run.read,
            run.putting,
        )
        if run.held:
            self.held_count -= len(tail.keys)
            if keys[-1] not in self._held_children:
                self._leaves[run.group].remove((run.since, run.serial, run))
        del keys[offset:]
        self.add(tail)
        return tail


def _worst_first(leaves: "SortedList[_Leaf]", score: Score) -> Iterator[_Candidate]:
    """A class's leaves by score. That rises and then falls with age, so the lowest is at an end."""
    from_old, from_new = iter(leaves), reversed(leaves)
    old, new = next(from_old), next(from_new)
    group = old[2].group
    old_score, new_score = score(group, old[0]), score(group, new[0])
    while old is not new:
        if old_score <= new_score:
            yield (old_score, *old, None)
            old = next(from_old)
            old_score = score(group, old[0])
        else:
            yield (new_score, *new, None)
            new = next(from_new)
            new_score = score(group, new[0])
    yield (old_score, *old, None)
