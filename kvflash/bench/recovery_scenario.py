"""What the recovery benchmark's parent process shares with the processes that it measures."""

import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BLOCK_TOKENS = 32
_SECTOR_BYTES = 512


@dataclass(frozen=True)
class Scenario:
    load: Callable[[], tuple[Any, Any]]
    """Gives the model and its tokenizer. It is pickled, and called in each new process."""
    conversations: int
    prompt_tokens: int
    new_tokens: int

    @property
    def restorable_blocks(self) -> int:
        """A prompt's last token is always computed, so its block is never read back."""
        return self.conversations * ((self.prompt_tokens - 1) // BLOCK_TOKENS)

    @property
    def conversation_blocks(self) -> int:
        """The last new token is never fed to the model, so it has no KV."""
        return -(-(self.prompt_tokens + self.new_tokens - 1) // BLOCK_TOKENS)

    @property
    def pool_blocks(self) -> int:
        """Room for half of the conversations."""
        return max(1, self.conversations // 2) * self.conversation_blocks


def drive_read_bytes() -> int:
    """What the kernel has fetched from drives for this process. The page cache does not count."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _SECTOR_BYTES
