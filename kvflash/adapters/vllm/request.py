"""What the tier knows of one request."""

from collections.abc import Iterable
from concurrent.futures import Future

from vllm.v1.kv_offload.base import ReqContext

from kvflash.adapters.backend import Scope


class Request:
    """Only vLLM's threads, which take turns, may use it."""

    def __init__(self, context: ReqContext, scope: Scope) -> None:
        self.context = context
        # No public call lists a request's chunks, and a tier is never asked about those that the
        # GPU or the CPU holds. vLLM only ever adds to this.
        self.positions: dict[bytes, int] = context._offload_key_positions
        """The token at which each chunk ends."""
        self.has_jobs = False
        self.worth_loading = False
        self.loaded_chunks = 0
        self.failed: set[bytes] = set()
        self.answers: dict[bytes, bool] = {}
        """Whether a cluster had each chunk."""
        self.question: Future[dict[bytes, bool]] | None = None
        self._scope = scope
        self._keys: dict[bytes, bytes] = {}

    def key(self, name: bytes) -> bytes:
        if (key := self._keys.get(name)) is None:
            key = self._keys[name] = self._scope.key(name)
        return key

    def chain(self, including: Iterable[bytes] = ()) -> dict[bytes, bytes]:
        """Each chunk's name and key, head first. Cache groups are interleaved."""
        names = sorted(self.positions, key=self.positions.__getitem__)
        names += (name for name in including if name not in self.positions)
        return {name: self.key(name) for name in names}
