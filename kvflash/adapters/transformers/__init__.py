"""Keeps the KV of a transformers model's `generate` in a store. May import torch."""

try:
    from kvflash.adapters.transformers.model import CachedModel, Report, UncachedWarning
    from kvflash.adapters.transformers.paged import PagedModel
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ModuleNotFoundError(
        f'{error.name} is not installed; run pip install ".[transformers]" in kvflash\'s source',
        name=error.name,
    ) from error

__all__ = ["CachedModel", "PagedModel", "Report", "UncachedWarning"]
