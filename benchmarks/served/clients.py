"""The clients of a run, and the clock that stands in for its GPU."""

import time

import numpy as np

from kvflash.bench.isolation import Tick
from kvflash.bench.serve.scenario import BLOCK_TOKENS, MAX_PROMPT_BLOCKS, Scenario, Served

MAX_TOKENS = (MAX_PROMPT_BLOCKS + 2) * BLOCK_TOKENS
HEAD_SIZE = 64
_MIN_STEP_S = 0.001
_STALL_S = 60


def kv_heads(scenario: Scenario) -> int:
    return scenario.block_bytes // (BLOCK_TOKENS * HEAD_SIZE * 4)  # K and V, of 2 bytes each.


def check_kv(found: np.ndarray, tokens: np.ndarray) -> None:
    """A token's KV starts with the token, and a block's tokens spell the hash of its prefix."""
    if not np.array_equal(found, tokens):
        raise RuntimeError("a request was given the KV of another prompt")


class Clients:
    """Each sends the trace's next request as soon as its last has a first token."""

    def __init__(self, scenario: Scenario, tick: Tick) -> None:
        self._scenario, self._tick = scenario, tick
        self._token_s = scenario.block_bytes / BLOCK_TOKENS / scenario.gpu_bytes_per_s
        self._prompts = enumerate(scenario.prompts)
        self._sent_at: dict[str, float] = {}
        self._waits_s: list[float] = []
        self._tokens = self._computed_tokens = 0
        self._began_at = self._computed_at = time.perf_counter()

    def are_done(self) -> bool:
        if self._sent_at and time.perf_counter() - max(self._sent_at.values()) > _STALL_S:
            raise RuntimeError(f"the engine has answered no request for {_STALL_S} s")
        return len(self._waits_s) == len(self._scenario.prompts)

    def send(self) -> dict[str, list[int]]:
        """The tokens of the new requests, by their ids."""
        new = {}
        while len(self._sent_at) < self._scenario.clients and (prompt := next(self._prompts, None)):
            name, keys = str(prompt[0]), prompt[1]
            # An engine always computes a prompt's last token, so that is not part of a block.
            new[name] = [*np.frombuffer(b"".join(keys), np.uint16).tolist(), 0]
            self._sent_at[name] = time.perf_counter()
            self._tokens += len(new[name])
        return new

    def compute(self, tokens: int) -> None:
        """Waits for a step. A real engine schedules it while the GPU runs the one before."""
        left_s = self._computed_at + tokens * self._token_s - time.perf_counter()
        time.sleep(max(_MIN_STEP_S, left_s))
        self._computed_at = time.perf_counter()
        self._computed_tokens += tokens

    def answer(self, name: str) -> None:
        self._waits_s.append(time.perf_counter() - self._sent_at.pop(name))
        self._tick()

    def result(self) -> Served:
        elapsed_s = time.perf_counter() - self._began_at
        cached = 1 - self._computed_tokens / self._tokens
        busy = self._computed_tokens * self._token_s / elapsed_s
        p50, p99 = np.percentile(self._waits_s, [50, 99]).tolist()
        return Served(self._tokens / elapsed_s, cached, busy, p50, p99)
