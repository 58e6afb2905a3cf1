"""The KV that real models compute for real text, as the benchmarks of compression store it."""

import os
from pathlib import Path

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2")
PASSAGES, PASSAGE_TOKENS, BLOCK_TOKENS = 2, 1024, 16


def real_kv(model: str, dtype: str = "bfloat16") -> bytes:
    """Blocks of 16 tokens. Each holds the keys and then the values of each layer, head by head."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvflash-benchmarks")
    paths = {each: cache / f"{model.replace('/', '--')}.{each}" for each in DTYPES}
    if not paths[dtype].exists():
        cache.mkdir(parents=True, exist_ok=True)
        _compute(model, paths)
    return paths[dtype].read_bytes()


def _compute(name: str, paths: dict[str, Path]) -> None:
    import quality
    import torch

    model, tokenizer = quality.load_model(name, "cpu")
    tokens = torch.tensor(tokenizer.encode(quality.read_text(None)))
    passages = []
    with torch.inference_mode():
        for part in tokens.chunk(PASSAGES):
            cache = model.base_model(part[None, :PASSAGE_TOKENS]).past_key_values
            kv = torch.cat([each for layer in cache.layers for each in (layer.keys, layer.values)])
            passages.append(kv.unflatten(2, (-1, BLOCK_TOKENS)).movedim(2, 0))
    for dtype, path in paths.items():
        blocks = torch.cat(passages).to(getattr(torch, dtype))
        blocks.flatten().view(torch.uint8).numpy().tofile(part_path := path.with_suffix(".part"))
        part_path.rename(path)
