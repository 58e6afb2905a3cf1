"""What the adapters of vLLM, LMCache and SGLang share. It imports no engine, and is not public."""

from kvflash.adapters.backend.adoption import Adoption
from kvflash.adapters.backend.backend import Backend
from kvflash.adapters.backend.feed import EventFeed
from kvflash.adapters.backend.jobs import Jobs, result_of
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings
from kvflash.adapters.backend.writer import Writer

__all__ = ["Adoption", "Backend", "EventFeed", "Jobs", "Scope", "Settings", "Writer", "result_of"]
