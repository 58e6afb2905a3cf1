"""Attention over KV that comes in parts, joined by a running softmax."""

import math

import torch

_SCORE_ELEMENTS = 1 << 22  # Bounds the temporaries where torch has no fused kernel to offer.
_FEW_QUERIES = 32


class RunningAttention:
    """Attention of `queries`, `[head, token, channel]`, over KV that is added in any order."""

    def __init__(self, queries: torch.Tensor, kv_heads: int, scale: float | None) -> None:
        self._dtype = queries.dtype
        self._scale = queries.shape[2] ** -0.5 if scale is None else scale
        self._queries = torch.unflatten(queries.contiguous(), 0, (kv_heads, -1))
        self._output: torch.Tensor | None = None
        self._log_sum = torch.empty(0)

    def add(self, keys: torch.Tensor, values: torch.Tensor, causal: bool = False) -> None:
        """Both are `[KV head, token, channel]`. With `causal` they are the queries' own tokens."""
        queries, keys, values = self._queries, keys[:, None], values[:, None]
        if causal:
            keys, values = (half.expand(-1, queries.shape[1], -1, -1) for half in (keys, values))
        else:  # A KV head's query heads are passed as tokens, so its KV is read only once.
            queries = queries.flatten(1, 2)[:, None]
        attend = _fused if _can_fuse(queries, keys, values) else _tiled
        self._merge(*attend(queries, keys, values, causal, self._scale))

    def add_runs(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Both are `[KV head, run, token, channel]`."""
        queries = self._queries.flatten(1, 2)[:, None]
        if queries.shape[2] > _FEW_QUERIES or not _can_fuse(queries, keys, values):
            self.add(keys.flatten(1, 2), values.flatten(1, 2))
            return
        # For so few queries, the copy that joins the runs would cost as much as attending.
        queries = queries.expand(-1, keys.shape[1], -1, -1)
        outputs, log_sums = _fused(queries, keys, values, False, self._scale)
        self._merge((outputs * log_sums.softmax(1)[..., None]).sum(1), log_sums.logsumexp(1))

    def result(self) -> torch.Tensor:
        """`[head, token, channel]`."""
        if self._output is None:
            raise ValueError("no KV was added")
        return self._output.flatten(0, 1).to(self._dtype)

    def _merge(self, output: torch.Tensor, log_sum: torch.Tensor) -> None:
        shape = self._queries.shape[:3]
        output, log_sum = output.to(log_sum.dtype).reshape(*shape, -1), log_sum.reshape(*shape, 1)
        if self._output is None:
            self._output, self._log_sum = output, log_sum
        else:
            self._output.lerp_(output, torch.sigmoid(log_sum - self._log_sum))
            self._log_sum = torch.logaddexp(self._log_sum, log_sum)


def _can_fuse(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
    return queries.is_cpu and keys.shape == values.shape and keys.stride(3) == values.stride(3) == 1


def _fused(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    # `scaled_dot_product_attention` runs this kernel too, but drops the softmax's log-sum-exp.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
    output, log_sum = kernel(queries, keys, values, 0.0, causal, scale=scale)
    return output, log_sum


def _tiled(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.promote_types(queries.dtype, torch.float32)
    keys, values = keys.to(dtype), values.to(dtype)
    slots = torch.arange(keys.shape[2], device=keys.device)
    tile = max(1, _SCORE_ELEMENTS // keys.shape[:3].numel())
    outputs, log_sums = [], []
    for start in range(0, queries.shape[2], tile):
        scores = (queries[:, :, start : start + tile].to(dtype) * scale) @ keys.mT
        if causal:
            scores.masked_fill_(slots > slots[start : start + tile, None], -math.inf)
        log_sums.append(scores.logsumexp(3))
        outputs.append(scores.softmax(3) @ values)
    return torch.cat(outputs, 2), torch.cat(log_sums, 2)
