"""The size of a model's KV cache, from its configuration."""
