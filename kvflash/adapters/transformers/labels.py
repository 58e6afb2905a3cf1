"""The labels that every block of a transformers model gets."""

from typing import Any

from kvflash.adapters.model_label import model_label
from kvflash.core.labels import Labels
from kvflash.paged.tenants import with_labels


def model_labels(model: Any, labels: Labels | None) -> Labels:
    name = getattr(model.config, "name_or_path", "") or type(model).__name__
    return with_labels({"engine": "transformers", "model": model_label(str(name))}, labels)
