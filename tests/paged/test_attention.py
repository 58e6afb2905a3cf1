import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvflash.paged import attention


@pytest.mark.parametrize("count", [1, 7, 19])
@pytest.mark.parametrize("value_channels", [8, 4], ids=["fused", "tiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_in_parts_equals_attention_at_once(count, value_channels, dtype, monkeypatch):
    monkeypatch.setattr(attention, "_SCORE_ELEMENTS", 100)
    torch.manual_seed(0)
    queries, keys = 30 * torch.randn(6, count, 8).to(dtype), torch.randn(2, 40, 8).to(dtype)
    values, past = torch.randn(2, 40, value_channels).to(dtype), 40 - count
    running = attention.RunningAttention(queries, 2, None)
    running.add(keys[:, past:], values[:, past:], causal=True)
    for part in (slice(18, 19), slice(19, past)):
        running.add(keys[:, part], values[:, part])
    running.add_runs(*(half[:, :18].unflatten(1, (3, 6)) for half in (keys, values)))
    mask = torch.ones(count, 40).tril(past).bool()
    exact = (each.double() for each in (queries, keys, values))
    expected = scaled_dot_product_attention(*exact, mask, enable_gqa=True).to(dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(running.result(), expected, atol=tolerance, rtol=0)
