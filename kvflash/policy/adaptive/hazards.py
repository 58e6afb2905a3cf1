"""Estimates each class's hazard rate (its rate of reuse, by age), and from that its score."""

import bisect
import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from kvflash.policy.adaptive.classes import SHAPE, Kind

Floats = NDArray[np.float64]

_CLASSES = math.prod(SHAPE)
# Ages are counted in the steps of `Pace`, and sorted into buckets that grow by half.
_EDGES = [0.0] + [1.5**j for j in range(42)]
_LOWER, _UPPER = np.array(_EDGES[:-1]), np.array(_EDGES[1:])
_WIDTHS = _UPPER - _LOWER
_BUCKETS = len(_WIDTHS)
# The prior falls with age, so that the policy acts as LRU until it has data.
_PRIOR_HAZARDS = 0.2 / (_UPPER + 30)
# How many reuses of its own it takes for a class to count as much as its parent.
_PARENT_REUSES = 5.0
_HALF_LIVES = np.maximum(20_000, 10 * _UPPER)
_FIT_EVERY = 50
_COHORTS_PER_DOUBLING = 8


class Hazards:
    """A wait runs from one use of some blocks to the next, or until it is cut short (censored).

    Open waits count too; otherwise every class would seem certain to be reused. They are grouped
    by start time in cohorts that widen with age, so a fit's cost does not depend on their number.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._fitted_at = 0.0
        self._ticks: list[float] = []
        self._reuses = np.zeros((_CLASSES, _BUCKETS))
        self._waited = np.zeros((_CLASSES, _BUCKETS))
        self._cohort_starts = np.zeros(1)
        self._cohort_ends = np.zeros(1)
        self._cohort_weights = np.zeros((1, _CLASSES))
        self._begun: defaultdict[tuple[int, float], float] = defaultdict(float)
        self._ended: defaultdict[tuple[int, float, float, bool], float] = defaultdict(float)
        self._fit()

    def tick(self, step: float) -> None:
        """Another request has come."""
        self.now += step
        self._ticks.append(self.now)
        if len(self._ticks) >= _FIT_EVERY:
            self._count_waits()
            self._fit()

    def begin(self, group: int, weight: float) -> None:
        self._begun[group, self.now] += weight

    def end(self, group: int, since: float, weight: float, reused: bool) -> None:
        if weight:
            self._ended[group, since, self.now, reused] += weight

    def score(self, group: int, since: float) -> float:
        """Expected hits per step of keeping such a block, if it is evicted at the best age."""
        bucket = bisect.bisect_right(_EDGES, self.now - since, hi=_BUCKETS) - 1
        return self._scores.item(group, bucket)

    def _count_waits(self) -> None:
        """Adds what happened since the last fit to the sums."""
        decay = 0.5 ** ((self.now - self._fitted_at) / _HALF_LIVES)
        self._reuses *= decay
        self._waited *= decay
        starts = np.append(self._cohort_starts, self._ticks)
        weights = np.zeros((len(starts), _CLASSES))
        weights[: len(self._cohort_weights)] = self._cohort_weights
        if self._begun:
            groups, began = np.array(list(self._begun)).T
            cohorts = np.searchsorted(starts, began, "right") - 1
            np.add.at(weights, (cohorts, groups.astype(int)), list(self._begun.values()))
        if self._ended:
            groups, began, ended, reused = np.array(list(self._ended)).T
            groups, shares = groups.astype(int), np.array(list(self._ended.values()))
            buckets = np.searchsorted(_LOWER, ended - began, "right") - 1
            np.add.at(self._reuses, (groups, buckets), shares * reused)
            np.add.at(self._waited, groups, shares[:, None] * self._spent(began, ended))
            np.subtract.at(weights, (np.searchsorted(starts, began, "right") - 1, groups), shares)
        np.maximum(weights, 0, out=weights)  # Rounding can leave them below zero.
        ends = np.append(self._cohort_ends, self._ticks)
        middles = (starts + ends) / 2
        # Not `@`, which would wake the threads of BLAS.
        self._waited += np.einsum("cg,cb->gb", weights, self._spent(middles, self.now))
        self._merge_cohorts(starts, ends, weights)
        self._ticks.clear()
        self._begun.clear()
        self._ended.clear()
        self._fitted_at = self.now

    def _spent(self, began: Floats, ended: Floats | float) -> Floats:
        """How long each of these waits has spent in each bucket since the last fit."""
        by_end = np.clip((ended - began)[:, None] - _LOWER, 0, _WIDTHS)
        by_fit = np.clip((self._fitted_at - began)[:, None] - _LOWER, 0, _WIDTHS)
        spent: Floats = by_end - by_fit
        return spent

    def _merge_cohorts(self, starts: Floats, ends: Floats, weights: Floats) -> None:
        widths = 2 ** np.floor(np.log2(np.maximum(1, (self.now - starts) / _COHORTS_PER_DOUBLING)))
        firsts = np.flatnonzero(
            np.append(True, starts[1:] // widths[1:] > starts[:-1] // widths[1:])
        )
        self._cohort_starts = starts[firsts]
        self._cohort_ends = np.maximum.reduceat(ends, firsts)
        self._cohort_weights = np.add.reduceat(weights, firsts)

    def _fit(self) -> None:
        """Fits all blocks, then kinds, rows and classes. Each level is the prior of the next."""
        reuses = self._reuses.reshape(*SHAPE, _BUCKETS)
        waited = self._waited.reshape(*SHAPE, _BUCKETS)
        # Most waits after a read end with that request's own put, which says nothing of others.
        root = (sums[: Kind.READ].sum((0, 1, 2)) for sums in (reuses, waited))
        hazards = _shrink(next(root), next(root), _PRIOR_HAZARDS, 1.0)
        for axes in ((1, 2), (2,), ()):
            level = reuses.sum(axes, keepdims=True), waited.sum(axes, keepdims=True)
            hazards = _shrink(*level, hazards, _PARENT_REUSES)
        self._scores = _best_rates(hazards.reshape(_CLASSES, _BUCKETS))


def _shrink(reuses: Floats, waited: Floats, parent: Floats, strength: float) -> Floats:
    """Hazards by age, drawn towards the parent's curve scaled to this class's own level."""
    scale = (reuses.sum(-1, keepdims=True) + 2) / ((waited * parent).sum(-1, keepdims=True) + 2)
    hazards: Floats = (reuses + strength) / (waited + strength / (parent * scale))
    return hazards


def _best_rates(hazards: Floats) -> Floats:
    """For each age, the best ratio of hits to time held over all ages at which to evict."""
    hazards = np.ascontiguousarray(hazards.T)
    used = -np.expm1(-hazards * _WIDTHS[:, None])
    unused, held = 1 - used, used / hazards
    best, hits, time = hazards.copy(), used, held
    for span in range(1, _BUCKETS):
        hits = used[:-span] + unused[:-span] * hits[1:]
        time = held[:-span] + unused[:-span] * time[1:]
        np.maximum(best[:-span], hits / time, out=best[:-span])
    return best.T
