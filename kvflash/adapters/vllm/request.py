"""What the tier knows of one request."""

from collections.abc import Iterable
from concurrent.futures import Future

from vllm.v1.kv_offload.base import ReqContext

from kvflash.adapters.backend import Adoption


class Request:
    """Only vLLM's threads, which take turns, may use it."""

    def __init__(self, context: ReqContext, adoption: Adoption) -> None:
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
        self._adoption = adoption
        self._keys: dict[bytes, list[bytes]] = {}

    def keys(self, name: bytes) -> list[bytes]:
        """The chunk's own key, and then the one that it has if it was adopted."""
        if (keys := self._keys.get(name)) is None:
            keys = self._keys[name] = self._adoption.candidates(name)
        return keys

    def chain(self, including: Iterable[bytes] = ()) -> dict[bytes, bytes]:
        """Each chunk's name and own key, head first. Cache groups are interleaved."""
        names = sorted(self.positions, key=self.positions.__getitem__)
        names += (name for name in including if name not in self.positions)
        return {name: self.keys(name)[0] for name in names}

    def find(self, chain: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """The chain, with the keys of adopted chunks. Any thread may call, and it may wait."""
        return dict(zip(chain, self._adoption.find(chain, list(chain.values())), strict=True))
