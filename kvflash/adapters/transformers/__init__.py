"""Keeps the KV of a transformers model's `generate` in a store. May import torch."""

from kvflash.core.errors import naming_extra

with naming_extra("transformers", "torch", "transformers"):
    from kvflash.adapters.transformers.model import CachedModel, UncachedWarning
    from kvflash.adapters.transformers.paged import PagedModel
    from kvflash.adapters.transformers.report import Report

__all__ = ["CachedModel", "PagedModel", "Report", "UncachedWarning"]
