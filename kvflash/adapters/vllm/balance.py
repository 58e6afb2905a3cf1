"""Shares the hits between the drive and the GPU, so that neither waits for the other.

A hit is worth loading only while the drive keeps up. When it is behind, a GPU that has nothing else
to do serves more by computing some hits again. It imports nothing of vLLM.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outlook:
    """What a request with a hit faces. Times are at the measured speeds."""

    queue_s: float
    """For the drive to end the loads that it has."""
    load_s: float
    """For the drive to read the hit."""
    recompute_s: float
    """For the GPU to compute the hit."""
    rest_s: float
    """For the GPU to compute the tokens after the hit."""
    other_work_s: float
    """For the GPU to compute the other prompts that wait for no load."""
    drive_is_behind: bool
    """Whether it has been loading for most of the last seconds."""

    def share_to_load(self) -> float:
        """How much of the hit to load, from its head. The engine computes the rest."""
        if self.queue_s + self.load_s <= self.recompute_s:
            return 1.0
        # The engine asks about no further request until it has computed this one, and the drive
        # has enough to do until then.
        if self.drive_is_behind and self.queue_s >= self.recompute_s + self.rest_s:
            return 0.0
        # The drive has time to spare, so it gets what arrives before the GPU runs out of work.
        return min(1.0, max(0.0, (self.other_work_s - self.queue_s) / self.load_s))
