"""The transformers cache, and the attention function, that run a model through a `Step`.

transformers passes the cache no queries and the attention function no cache, so a context variable
connects them. The batch is one row of tokens, told apart by their positions.
"""

from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, Cache

from kvflash.adapters.transformers.prefill import CACHE_NAME
from kvflash.adapters.transformers.support import Unsupported
from kvflash.paged.spill import ForwardPass

_IMPLEMENTATION = "kvflash"
# Arguments with which a model asks for more than plain causal attention.
_EXTRAS = ("softcap", "s_aux", "sliding_window", "position_bias", "dropout")
_running: ContextVar["PagedCache"] = ContextVar("kvflash_paged_cache")


class PagedCache(Cache):
    """Serves one forward pass.

    `get_seq_length` returns `reported_tokens`, a placeholder, since the sequences differ in
    length. A model that depends on it is refused.
    """

    def __init__(self, step: ForwardPass, reported_tokens: int = 0) -> None:
        super().__init__(layers=[])
        self._step = step
        self._reported_tokens = reported_tokens
        self._new: tuple[int, torch.Tensor, torch.Tensor] | None = None

    def run(self, model: Any, **arguments: Any) -> torch.Tensor:
        """The logits, `[token, vocabulary]`. No other thread may use the model meanwhile."""
        config = model.config
        own, token = config._attn_implementation_internal, _running.set(self)
        config._attn_implementation_internal = _IMPLEMENTATION
        try:
            logits: torch.Tensor = model(
                input_ids=self._step.token_ids[None],
                position_ids=self._step.positions[None],
                use_cache=True,
                **{CACHE_NAME: self},
                **arguments,
            ).logits
        finally:
            config._attn_implementation_internal = own
            _running.reset(token)
        return logits[0]

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._new is not None:
            raise Unsupported("the model does not use transformers' attention interface")
        self._new = layer_idx, key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._reported_tokens

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        new, self._new = self._new, None
        if new is None or new[1] is not keys or new[2] is not values:
            raise Unsupported("the model attends to other keys or values than those it caches")
        return self._step.attend(new[0], queries[0], keys[0], values[0], scale)


def _attend(
    module: torch.nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    if (cache := _running.get(None)) is None:
        raise RuntimeError("another thread is running this model through a PagedModel; take turns")
    for name in _EXTRAS:
        if isinstance(value := arguments.get(name), torch.Tensor) or value:
            raise Unsupported(f"the model's attention uses {name}")
    if attention_mask is not None:
        raise Unsupported("the model makes an attention mask of its own")
    return cache.attend(queries, keys, values, scaling).transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
