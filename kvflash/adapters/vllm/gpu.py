"""What the connector sees of the GPU: how fast it computes prompts, and how much waits for it."""

import collections
import itertools
import time
from collections.abc import Container

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvflash.core.cost import Cost

# So much of a queue tells enough, and a look at all of a long one would take time.
_MAX_REQUESTS_SEEN = 64
# A chunk from flash is looked up several times, and allocated, pinned and released. In all, that
# takes vLLM's scheduler about this many times as long as one lookup of a chunk in its buffer.
_LOOKUPS_PER_LOAD = 12
_MIN_TIMED_HIT_TOKENS = 512  # A shorter hit shows mostly the cost of the call.
_TIMED_STEPS = 64


class Gpu:
    """Only vLLM's threads may call."""

    def __init__(self, config: VllmConfig) -> None:
        self.cost = Cost()
        """Of a token of a prompt. Without the connector, it stays unknown."""
        self.lookup_cost = Cost()
        """Of a token that hits in vLLM's buffer, in the scheduler's CPU time."""
        self._token_times_s = collections.deque[float](maxlen=_TIMED_STEPS)
        """Of a token in each of the last steps."""
        # A smaller step is mostly decoding and overhead.
        self._min_tokens = config.scheduler_config.max_num_batched_tokens // 4
        self._steps = collections.deque([0] * config.max_concurrent_batches)
        """The tokens of each step that may still be running."""
        self._scheduled_at = 0.0
        self._prefilling: dict[str, Request] = {}

    def note_request(self, request: Request) -> None:
        self._prefilling[request.request_id] = request

    def forget(self, request_id: str) -> None:
        self._prefilling.pop(request_id, None)

    def note_lookup(self, cpu_s: float, hit_tokens: int) -> None:
        if hit_tokens >= _MIN_TIMED_HIT_TOKENS:
            self.lookup_cost.add((now := time.monotonic()) - cpu_s, now, hit_tokens)

    def outruns_scheduler(self) -> bool:
        """Whether the GPU computes a chunk in less time than the scheduler takes to have it loaded.

        No drive can help then. It takes small chunks and a very fast GPU.
        """
        if len(self._token_times_s) < _TIMED_STEPS or not (lookup_s := self.lookup_cost.unit_s):
            return False
        # Only the faster steps show the GPU's own speed, since the scheduler holds the others up.
        return sorted(self._token_times_s)[_TIMED_STEPS // 4] < _LOOKUPS_PER_LOAD * lookup_s

    def note_step(self, tokens: int) -> None:
        """vLLM schedules a step as soon as the oldest that was running has ended."""
        before, self._scheduled_at = self._scheduled_at, time.monotonic()
        self._steps.append(tokens)
        if (ended_tokens := self._steps.popleft()) > self._min_tokens:
            self.cost.add(before, self._scheduled_at, ended_tokens)
            self._token_times_s.append((self._scheduled_at - before) / ended_tokens)
        for request in self._first_requests():
            if request.num_output_tokens or request.is_finished():
                self.forget(request.request_id)

    def waiting_tokens(self, but_for: Container[str]) -> int:
        """What is left to compute of the prompts, other than of the requests with those ids."""
        return sum(
            max(0, request.num_prompt_tokens - request.num_computed_tokens)
            for request in self._first_requests()
            if request.request_id not in but_for
        )

    def _first_requests(self) -> list[Request]:
        return list(itertools.islice(self._prefilling.values(), _MAX_REQUESTS_SEEN))
