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


class Gpu:
    """Only vLLM's threads may call."""

    def __init__(self, config: VllmConfig) -> None:
        self.cost = Cost()
        """Of a token of a prompt. Without the connector, it stays unknown."""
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

    def note_step(self, tokens: int) -> None:
        """vLLM schedules a step as soon as the oldest that was running has ended."""
        before, self._scheduled_at = self._scheduled_at, time.monotonic()
        self._steps.append(tokens)
        if (ended_tokens := self._steps.popleft()) > self._min_tokens:
            self.cost.add(before, self._scheduled_at, ended_tokens)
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
