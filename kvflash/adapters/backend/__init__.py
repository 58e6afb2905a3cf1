"""What the adapters of vLLM, LMCache and SGLang share. It imports no engine, and is not public."""

from kvflash.adapters.backend.backend import Backend
from kvflash.adapters.backend.feed import EventFeed
from kvflash.adapters.backend.identity import Harmless, Identity
from kvflash.adapters.backend.jobs import Jobs, result_of
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings
from kvflash.adapters.backend.writer import Writer

__all__ = [
    "Backend",
    "EventFeed",
    "Harmless",
    "Identity",
    "Jobs",
    "Scope",
    "Settings",
    "Writer",
    "result_of",
]
