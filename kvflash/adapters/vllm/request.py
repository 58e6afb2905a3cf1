"""What the tier knows of one request."""

import contextlib
from collections.abc import Iterable

from vllm.v1.kv_offload.base import ReqContext

from kvflash.adapters.backend import Scope


class Request:
    """Only vLLM's threads may use it, one at a time."""

    def __init__(self, context: ReqContext, scope: Scope) -> None:
        self.context = context
        self.tenant: object = (context.kv_transfer_params or {}).get("tenant")
        """As the client sent it, so it may be any JSON value."""
        # No public call lists a request's chunks, and a tier is never asked about those that the
        # GPU or the CPU holds. vLLM only ever adds to this.
        self.positions: dict[bytes, int] = context._offload_key_positions
        """The token at which each chunk ends."""
        self.has_jobs = False
        self.worth_loading = False
        self.loaded_chunks = 0
        self.failed: set[bytes] = set()
        self.sizes: dict[bytes, int | None] = {}
        """The store's last answer for each chunk: its size, or None if it was absent."""
        self.leases = contextlib.ExitStack()
        """Those of this step's lookups. A load takes them over."""
        self._scope = scope
        self._chain: dict[bytes, bytes] = {}

    def chain(self, including: Iterable[bytes] = ()) -> dict[bytes, bytes]:
        """Each chunk's name and own key, head first. Cache groups are interleaved."""
        known, key = self._chain, self._scope.key
        if len(known) != len(self.positions):
            names = sorted(self.positions, key=self.positions.__getitem__)
            known = self._chain = {name: known.get(name) or key(name) for name in names}
        return known | {name: key(name) for name in including if name not in known}
