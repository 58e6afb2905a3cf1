"""Turns a tier's callbacks back into requests, and gives their blocks a class."""

import math
from collections import Counter
from collections.abc import Sequence

from kvflash.policy.adaptive import classes
from kvflash.policy.adaptive.hazards import Hazards
from kvflash.policy.adaptive.pace import Pace
from kvflash.policy.adaptive.runs import LONGEST_RUN, Forest, Request, Run
from kvflash.policy.base import EvictionAction, EvictionPolicy

# Ghosts are evicted keys that are remembered. Without them, the reuse of a class that is evicted
# early would never be seen.
_GHOSTS_PER_KEY = 3
_FEWEST_GHOSTS = 65_536
# A put that adds at most this many blocks to an unread chain counts as decoding, not as a new turn.
_DECODED_BLOCKS = 4
_SMOOTHING = 0.05


class AdaptivePolicy(EvictionPolicy):
    """Evicts the blocks with the fewest expected hits for the time that they would be held.

    It learns that online, for classes of blocks, and never offers a block before its children.
    """

    def __init__(self) -> None:
        self._forest = Forest()
        self._hazards = Hazards()
        self._pace = Pace()
        self._block_bytes = 0.0
        self._victim_score = 0.0  # A moving average.
        self._last_created: Run | None = None

    def admit(self, keys: Sequence[bytes]) -> int:
        """Refuses a tail that would be evicted at once.

        Flash makes room before it writes, so that tail would first push out better blocks.
        """
        if not keys:
            return 0
        self._put(self._runs_of(keys), announced=True)
        if not (self._victim_score and self._block_bytes):  # It has never been full.
            return len(keys)
        absent = [run for run in self._runs_of(keys) if not run.held]
        needed = self._forest.held_count + sum(len(run.keys) for run in absent)
        excess = needed - int(self.tier.capacity_bytes / self._block_bytes)
        if not absent or excess <= 0:
            return len(keys)
        for run in absent:
            self._set_held(run, True)
        victims = set(self._forest.worst(excess, self._hazards.score))
        for run in reversed(absent):
            self._set_held(run, False)
        count = len(keys)
        while count and keys[count - 1] in victims:
            count -= 1
        return count

    def on_keys_created(self, keys: Sequence[bytes]) -> None:
        if keys and (size := self.tier.size(keys[0])):
            usual = self._block_bytes or size
            self._block_bytes = usual + _SMOOTHING * (size - usual)
        if len(keys) == 1 and self._restore(keys[0]):
            return
        parent = None
        for piece in self._forest.partition(list(dict.fromkeys(keys))):
            if isinstance(piece, list):
                run = Run(piece, parent, True, classes.UNCHAINED, self._hazards.now)
                self._forest.add(run)
                self._last_created, parent = run if len(keys) == 1 else None, piece[-1]
            elif not piece.held:
                if not piece.putting:  # Promoted, or read after it was given up.
                    self._read(piece)
                self._set_held(piece, True)
                parent = None

    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        if not (runs := self._runs_of(keys)):
            return
        if runs[-1].putting:
            for run in runs:
                run.putting = False
        elif any(run.request is None for run in runs):
            self._put(runs, announced=False)
        elif unread := [run for run in runs if not (run.read and run.since == self._hazards.now)]:
            self._tick()
            for run in unread:
                self._read(run)

    def on_keys_removed(self, keys: Sequence[bytes]) -> None:
        self._last_created = None
        # Victims come tail first, and runs are found head first.
        for piece in reversed(self._forest.partition(list(dict.fromkeys(reversed(keys))))):
            if isinstance(piece, Run) and piece.held:
                piece.putting = piece.read = False
                self._set_held(piece, False)
        self._trim_history(len(keys))

    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        count = max(1, math.ceil(expected_ratio * self._forest.held_count))
        keys = self._forest.worst(count, self._hazards.score)
        if not keys:
            return []
        self._victim_score += _SMOOTHING * (
            self._score(self._forest.runs[keys[-1]]) - self._victim_score
        )
        return [EvictionAction(keys, self.destination)]

    def lifetime_classes(self, keys: Sequence[bytes]) -> Sequence[int]:
        """1 for a block that scores better than recent victims, and so will stay a while."""
        runs = list(map(self._forest.runs.get, keys))
        stays = {
            run: int(run is not None and self._score(run) > self._victim_score) for run in set(runs)
        }
        return [stays[run] for run in runs]

    def _score(self, run: Run) -> float:
        return self._hazards.score(run.group, run.since)

    def _tick(self) -> None:
        self._hazards.tick(self._pace.step(self.tier.now()))

    def _restore(self, key: bytes) -> bool:
        """Joins into one run the keys that come singly, coldest first, when a store opens."""
        run = self._last_created
        if run is None or len(run.keys) == LONGEST_RUN or key in self._forest.runs:
            return False
        self._forest.prepend(run, key)
        return True

    def _runs_of(self, keys: Sequence[bytes]) -> list[Run]:
        self._last_created = None
        runs = []
        for piece in self._forest.partition(list(dict.fromkeys(keys))):
            if isinstance(piece, list):
                piece = Run(piece, None, False, classes.UNCHAINED, self._hazards.now)
                self._forest.add(piece)
            runs.append(piece)
        return runs

    def _set_held(self, run: Run, held: bool) -> None:
        self._forest.unlink(run)
        run.held = held
        self._forest.link(run)

    def _read(self, run: Run) -> None:
        self._end_wait(run, reused=True)
        run.uses += 1
        run.read = True
        self._begin_wait(run, classes.read(run.uses), 1 / len(run.keys))

    def _put(self, runs: list[Run], announced: bool) -> None:
        """Records a put of a whole chain, without counting again what its get has counted."""
        length = sum(len(run.keys) for run in runs)
        known, last = 0, None
        for run in runs:
            if run.request is None:
                break
            known, last = known + len(run.keys), run
        earlier = last.request if last else None
        turn, decoding = 0, False
        if last and earlier:
            grown = known == earlier.length < length <= known + _DECODED_BLOCKS
            decoding = grown and last.held and not last.read and not runs[0].read
            if decoding:
                turn = earlier.turn
            elif known >= max(2, earlier.length - 1):
                turn = earlier.turn + 1
        if not decoding and not runs[0].read:
            self._tick()
        for run in runs:
            self._end_wait(run, reused=not decoding)
            run.uses += not run.read and not (decoding and run.uses)
        request = Request(length, turn, runs[-1].keys[-1])
        self._rebuild(runs, request, length - known, announced)
        if earlier and 2 <= known < min(length, earlier.length):
            self._abandon(earlier, known)
        self._trim_history(length)

    def _rebuild(self, runs: list[Run], request: Request, new_blocks: int, putting: bool) -> None:
        """Replaces a chain's runs by as few as its classes allow."""
        ordinary, now = classes.ordinary(request.turn, new_blocks), self._hazards.now
        merged: list[Run] = []
        for run in runs:
            is_shared = run.uses > request.turn + 1
            group = classes.shared(request.turn, run.uses) if is_shared else ordinary
            last = merged[-1] if merged else None
            if (
                last
                and (last.group, last.held) == (group, run.held)
                and len(last.keys) + len(run.keys) <= LONGEST_RUN
            ):
                last.keys += run.keys
            else:
                merged.append(Run(run.keys.copy(), None, run.held, group, now, uses=run.uses))
        if new_blocks and request.length > 1:
            last = merged[-1]
            group = classes.tip(request.turn, new_blocks)
            tip = Run([last.keys.pop()], None, last.held, group, now, uses=1)
            merged[-1:] = [last, tip] if last.keys else [tip]
        sizes: Counter[int] = Counter()
        for run in merged:
            sizes[run.group] += len(run.keys)
        for group in sizes:
            self._hazards.begin(group, 1.0)
        for run in reversed(runs):
            self._forest.unlink(run)
            run.held = False  # Otherwise unlinking a child would make it a leaf again.
        parent = None
        for run in merged:
            run.parent, run.request, run.putting = parent, request, putting
            run.weight = 1 / sizes[run.group]
            self._forest.add(run)
            parent = run.keys[-1]

    def _abandon(self, earlier: Request, kept_blocks: int) -> None:
        """Moves the blocks of `earlier` that lie past a fork to an `abandoned` class."""
        group = classes.abandoned(kept_blocks, earlier.length)
        key: bytes | None = earlier.last_key
        while key is not None and (run := self._forest.runs.get(key)) and run.request is earlier:
            self._end_wait(run, reused=False)
            self._begin_wait(run, group, 1 / (earlier.length - kept_blocks))
            key = run.parent

    def _begin_wait(self, run: Run, group: int, weight: float) -> None:
        self._forest.reclassify(run, group, self._hazards.now)
        run.weight = weight
        self._hazards.begin(group, weight * len(run.keys))

    def _end_wait(self, run: Run, reused: bool) -> None:
        self._hazards.end(run.group, run.since, run.weight * len(run.keys), reused)

    def _trim_history(self, added: int) -> None:
        """Drops ghosts over the limit, in proportion to `added`, to bound the time of a call."""
        forest = self._forest
        limit = forest.held_count + max(_FEWEST_GHOSTS, _GHOSTS_PER_KEY * forest.held_count)
        limit = max(limit, len(forest.runs) - (_GHOSTS_PER_KEY + 2) * added)
        while len(forest.runs) > limit:
            self._end_wait(forest.forget_ghost(), reused=False)
