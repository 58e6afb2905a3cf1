"""Keeps the KV of a transformers model's `generate` in a store. May import torch."""

from kvflash.core.errors import naming_extra

with naming_extra("transformers", "torch", "transformers"):
    from kvflash.adapters.transformers.model import CachedModel, Report, UncachedWarning
    from kvflash.adapters.transformers.paged import PagedModel

__all__ = ["CachedModel", "PagedModel", "Report", "UncachedWarning"]
