"""Each layout of a fleet's stores at each capacity, and the best of them, as the plan's JSON."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvflash.sizing import costs
from kvflash.sizing.curve import Point
from kvflash.sizing.fleet import Fleet
from kvflash.sizing.purchase import Drive, purchase
from kvflash.sizing.workload import Workload

Fields = dict[str, Any]

# A TTFT that is better by less is no reason for a larger store, or for more sharing.
_NEGLIGIBLE_REDUCTION = 0.01


@dataclass(frozen=True)
class Planner:
    fleet: Fleet
    workload: Workload
    setup: costs.Setup
    drive: Drive
    ram_hit_ratio: float
    write_budget_bytes: int | None

    def layouts(self, capacities: Sequence[int]) -> list[Fields]:
        held_share = costs.USABLE_SHARE * self.setup.compression_ratio
        held = [each * held_share / self.setup.kv_bytes_per_token for each in capacities]
        budget = costs.budget_tokens_per_s(self.setup, self.write_budget_bytes or math.inf)
        rows = {
            stores: [
                self._row(stores, capacity, *points)
                for capacity, points in zip(
                    capacities, self.workload.points(held, stores, budget), strict=True
                )
            ]
            for stores in set(self.fleet.layouts().values())
        }
        return [
            {"layout": name, "stores": stores, "capacities": rows[stores]}
            for name, stores in self.fleet.layouts().items()
        ]

    def _row(self, stores: int, capacity_bytes: int, point: Point, unlimited: Point) -> Fields:
        hosts, share = self.fleet.hosts, self.workload.busiest_host_share
        peak = self.workload.peak_ratio
        host_stores = math.ceil(stores / hosts) if stores > 1 else 1 / hosts
        host_bytes = capacity_bytes * host_stores / stores
        outcome = costs.evaluate(self.setup, capacity_bytes, point, self.ram_hit_ratio, share)
        bought = purchase(
            self.setup, self.drive, hosts, host_bytes, point, self.ram_hit_ratio, share, peak
        )
        return _fields(outcome) | {
            "hit_ratio_without_budget": unlimited.hit_ratio,
            "purchase": _fields(bought),
        }


def verdict(layouts: Sequence[Fields]) -> Fields:
    """The choice with the fewest drives among those that meet the target.

    Choices that pay for themselves come first. If none meets the target, it is the nearest.
    """
    choices = [
        {
            "meets_target": row["purchase"]["ttft_reduction"] >= costs.TARGET_REDUCTION - 1e-9,
            "layout": layout["layout"],
            "capacity_bytes": row["capacity_bytes"],
            **row["purchase"],
            "saving_per_day": row["gpu_saving_per_day"] - row["purchase"]["drive_cost_per_day"],
        }
        for layout in reversed(layouts)
        for row in layout["capacities"]
    ]
    if not (meeting := [choice for choice in choices if choice["meets_target"]]):
        return max(choices, key=lambda choice: (choice["ttft_reduction"], -choice["drives"]))
    meeting = [choice for choice in meeting if choice["saving_per_day"] >= 0] or meeting
    drives = min(choice["drives"] for choice in meeting)
    fewest = [choice for choice in meeting if choice["drives"] == drives]
    enough = max(choice["ttft_reduction"] for choice in fewest) - _NEGLIGIBLE_REDUCTION
    return next(choice for choice in fewest if choice["ttft_reduction"] >= enough)


def _fields(result: Any) -> Fields:
    """Infinity, the life of a drive that is never written, becomes None: JSON lacks it."""
    fields = dataclasses.asdict(result)
    return {name: None if value == math.inf else value for name, value in fields.items()}
