"""A model's namespace and block layout, kept up to date as the model changes."""

import threading
from dataclasses import replace
from typing import Any

import torch

from kvflash.adapters.transformers.fingerprint import Snapshot
from kvflash.adapters.transformers.support import check_model, probe_layout
from kvflash.adapters.versions import warn_if_untested
from kvflash.core.keys import Namespace
from kvflash.paged.codecs import Codec, as_codec
from kvflash.paged.layout import Layout
from kvflash.paged.tenants import with_salt


class Identity:
    """Probes and hashes a model again only when it has changed. Any thread may call it."""

    def __init__(
        self, model: Any, block_tokens: int, salt: str, codec: Codec | str | None = None
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise TypeError(f"model must be a model that can generate, not {type(model).__name__}")
        warn_if_untested("transformers")
        self._model = model
        self._codec = as_codec(codec)
        # Checks the arguments at once, even for a model that will never get a namespace.
        self._template = Namespace("unknown", "unknown", block_tokens, salt=salt)
        self._lock = threading.Lock()
        self._probed: tuple[object, Layout] | None = None
        self._hashed: tuple[object, str] | None = None

    def current(self, salt: str | None = None) -> tuple[Namespace, Layout]:
        """Raises `Unsupported` if the model's cache cannot be restored exactly."""
        salt = with_salt(self._template, salt).salt
        with self._lock:
            snapshot = Snapshot(self._model)
            check_model(self._model, snapshot)
            change_marker = snapshot.change_marker()
            state = (change_marker, snapshot.settings)
            if self._probed is None or self._probed[0] != state:
                exact = probe_layout(self._model, self._template.block_tokens)
                self._probed = state, replace(exact, codec=self._codec)
            if self._hashed is None or self._hashed[0] != change_marker:
                self._hashed = change_marker, snapshot.weights()
            layout = self._probed[1]
            name = f"weights:{self._hashed[1]} settings:{snapshot.settings}"
            return layout.namespace(name, salt=salt), layout
