"""Decides for `compress="auto"` whether compression would slow the writes down."""

import math
import time
from typing import Literal, TypeAlias

from kvflash import _native
from kvflash.core.cost import Cost

Compress: TypeAlias = bool | Literal["auto"]

_DEMAND_WINDOW_S = 0.25
# An encoder that is busy for less of the time than this holds up no stream of puts.
_BUSY_SHARE = 0.4
# Without samples, the encoder's speed stays what it was when the CPU was last busy.
_RETRY_S = 1.0


class Pace:
    """The speeds of the encoder and the drives, and the demand on them. Any thread may call."""

    def __init__(self) -> None:
        self._encoding, self._writing = Cost(), Cost()
        self._recent_bytes = self._asked_at = 0.0

    def compresses(self, setting: Compress, nbytes: int) -> bool:
        """Whether to compress the next blocks, which have that many bytes."""
        if setting != "auto":
            return bool(setting)
        before, self._asked_at = self._asked_at, (now := time.monotonic())
        kept = math.exp(min(0, before - now) / _DEMAND_WINDOW_S)
        self._recent_bytes = self._recent_bytes * kept + nbytes
        encode_s, write_s = self._encoding.unit_s, self._writing.unit_s
        if not (encode_s and write_s) or encode_s <= write_s:
            return True
        if now > self._encoding.ended_at + _RETRY_S:
            self._encoding = Cost()
            return True
        return self._recent_bytes * encode_s < _BUSY_SHARE * _DEMAND_WINDOW_S

    def note(self, batch: _native.Pending) -> None:
        """Takes a sample from a write or an encoding that has settled."""
        if batch.nbytes and not batch.error:
            cost = self._encoding if isinstance(batch, _native.Encoding) else self._writing
            cost.add(batch.began_s, batch.ended_s, batch.nbytes)
