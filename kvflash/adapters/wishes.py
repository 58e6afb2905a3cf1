"""What a request may ask of the store in its `kv_transfer_params`, within the operator's limits."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvflash.client.interface import BlockStore, Kept, Keys
from kvflash.core.units import parse_duration


class Wishes(NamedTuple):
    store: bool = True
    keep_s: float = 0

    @classmethod
    def of(cls, params: object) -> "Wishes":
        """`params` are as a client sent them. A `keep` that is no duration counts as none.

        Any `store` but true counts as false, so that a misspelt refusal still leaves nothing.
        """
        if not isinstance(params, Mapping):
            return cls()
        if params.get("store") is not None and params["store"] is not True:
            return cls(store=False)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return cls(keep_s=parse_duration(params.get("keep", 0)))
        return cls()


@dataclass(frozen=True)
class KeepLimits:
    OPTIONS = ("max_keep", "keep_share")
    max_keep_s: float = 3600
    share: float = 0.25

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "KeepLimits":
        share = config.get("keep_share", cls.share)
        if type(share) not in (int, float) or not 0 <= share <= 1:
            raise ValueError(f"keep_share must be a number from 0 to 1, not {share!r}")
        return cls(parse_duration(config.get("max_keep", cls.max_keep_s), "max_keep"), float(share))

    def keep(self, store: BlockStore, keys: Keys, wishes: Wishes) -> None:
        """Call it once the request's puts have ended. It does not wait."""
        if wishes.keep_s and self.share:
            store.note(Kept(keys, min(wishes.keep_s, self.max_keep_s), self.share))
