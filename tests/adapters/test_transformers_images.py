"""Prompts with images, and text on a multimodal model."""

import pytest
import torch
import transformers

from kvflash.adapters.transformers import CachedModel, UncachedWarning
from tests.adapters.models import (
    NOT_ON_OLDEST,
    SIZES,
    assert_close,
    assert_identical,
    left_padded,
    run,
    tokens,
)

pytestmark = [
    pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning"),
    NOT_ON_OLDEST,
]
IMAGE, IMAGE_TOKENS = 2, 16
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.2,
}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
M_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
CONFIGS = {
    "llava": {"text_config": SIZES | {"model_type": "llama"}, "image_token_index": IMAGE},
    "idefics3": {"text_config": SIZES, "image_token_id": IMAGE, "scale_factor": 1},
    "gemma3": {
        "text_config": SIZES | LAYERS | {"head_dim": 8},
        "image_token_index": IMAGE,
        "mm_tokens_per_image": IMAGE_TOKENS,
    },
    "qwen2_vl": {
        "text_config": SIZES | M_ROPE,
        "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        "image_token_id": IMAGE,
    },
}


def multimodal(kind):
    torch.manual_seed(0)
    settings = {"vision_config": VISION} | CONFIGS[kind]
    settings = {name: dict(v) if isinstance(v, dict) else v for name, v in settings.items()}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if kind == "gemma3":  # It starts as zeros, which would make all images alike.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.generation_config.suppress_tokens = [IMAGE]
    return model


def inputs(kind, *rows):
    """As a processor makes them. A row is a list of tokens and of images' seeds."""
    placeholder = torch.full((1, IMAGE_TOKENS), IMAGE)
    parts = [[placeholder if isinstance(part, int) else part for part in row] for row in rows]
    token_ids, made = left_padded([torch.cat(row, dim=1) for row in parts])
    made["input_ids"] = token_ids
    if name := {"gemma3": "token_type_ids", "qwen2_vl": "mm_token_type_ids"}.get(kind):
        made[name] = (token_ids == IMAGE).long()
    shape = (64, 1176) if kind == "qwen2_vl" else (1, 3, 16, 16)
    seeds = [[part for part in row if isinstance(part, int)] for row in rows]
    pixels = [[torch.randn(shape, generator=torch.manual_seed(s)) for s in row] for row in seeds]
    if not (count := sum(map(len, seeds))):
        return made
    if kind == "idefics3":
        most = max(map(len, pixels))
        tiles = torch.stack([torch.cat(p + [torch.zeros(shape)] * (most - len(p))) for p in pixels])
        return made | {"pixel_values": tiles, "pixel_attention_mask": (tiles[:, :, 0] != 0).long()}
    made["pixel_values"] = torch.cat([image for row in pixels for image in row])
    if kind == "qwen2_vl":
        made["image_grid_thw"] = torch.tensor([[1, 8, 8]] * count)
    return made


def ask(cached, made, monkeypatch):
    """The tokens read back for each row, and the runs of the vision tower. Checks the output."""
    base, runs = type(cached._model.model), []
    encode = base.get_image_features
    with monkeypatch.context() as patch:
        patch.setattr(base, "get_image_features", lambda *a, **k: runs.append(1) or encode(*a, **k))
        output = run(cached, None, 2, **made)
    assert_close(output, run(cached._model, None, 2, **made))
    return [row.cached_tokens for row in cached.report.rows], len(runs)


@pytest.mark.parametrize("kind", CONFIGS)
def test_same_picture_skips_the_vision_tower_and_another_misses(kv, kind, monkeypatch):
    cached, intro = CachedModel(multimodal(kind), kv, block_tokens=8), tokens(11)
    question, other = tokens(15, seed=1), tokens(22, seed=2)
    for rows, expected in [
        ([[intro, 0, question]], ([0], 1)),
        ([[intro, 0, question]], ([40], 0)),
        ([[intro, 0, other]], ([27], 0)),
        ([[intro, 0, other, question]], ([48], 0)),
        ([[intro, 1, question]], ([8], 1)),
        ([[intro, 0, question, 1, other[:, :2]]], ([40], 1)),
        ([[intro, 0, question, 1, question]], ([58], 0)),
        ([[intro, 1, other], [other], [intro, 0, question, 3, other]], ([27, 0, 40], 1)),
        ([[other]], ([16], 0)),
    ]:
        assert ask(cached, inputs(kind, *rows), monkeypatch) == expected


def test_warmed_picture_gives_the_logits_of_a_miss(kv, monkeypatch):
    model, made = multimodal("gemma3"), inputs("gemma3", [tokens(3), 0, tokens(2)])
    cached = CachedModel(model, kv)
    cached.warm(made)
    assert kv.match(cached.block_keys(made)) == len(kv) > 0
    assert_identical(run(cached, None, **made), run(CachedModel(model, None), None, **made))
    assert ask(cached, made, monkeypatch) == ([19], 0)
    del made["token_type_ids"]
    assert ask(cached, made, monkeypatch) == ([0], 1)


@pytest.mark.parametrize("reason", ["ends with an image", "marks other tokens", "no token between"])
def test_images_that_cannot_be_restored_exactly_run_uncached(kv, reason):
    rest = [1, tokens(3)] if reason == "no token between" else []
    model, made = multimodal("gemma3"), inputs("gemma3", [tokens(40), 0, *rest])
    made["token_type_ids"][0, :9] = reason == "marks other tokens"
    with pytest.warns(UncachedWarning, match=reason):
        assert_identical(run(CachedModel(model, kv), None, **made), run(model, None, **made))
    assert len(kv) == 0


def test_images_that_change_the_tokens_around_them_run_uncached(kv):
    vision = VISION | {"vocab_size": 32, "num_visual_indicator_tokens": 2}
    config = transformers.Ovis2Config(
        vision_config=vision,
        text_config=dict(SIZES),
        image_token_id=IMAGE,
        visual_indicator_token_ids=[3, 4],
        vocab_size=128,
        hidden_size=32,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    made = inputs("ovis2", [tokens(9), torch.tensor([[3]]), 0, torch.tensor([[4]]), tokens(9)])
    with pytest.warns(UncachedWarning, match="more tokens than their placeholders"):
        assert_identical(run(CachedModel(model, kv), None, **made), run(model, None, **made))
    assert len(kv) == 0


@pytest.mark.timeout(900)
def test_real_model_answers_a_second_question_without_its_vision_tower(request, kv, monkeypatch):
    if not request.config.getoption("--long"):
        pytest.skip("needs --long")
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    cached, found = CachedModel(model, kv), []
    for colour, text in [
        ("red", "Name the colour."),
        ("red", "Is it red?"),
        ("blue", "Is it red?"),
    ]:
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        made = processor(
            text=prompt, images=[Image.new("RGB", (64, 64), colour)], return_tensors="pt"
        )
        found.append(ask(cached, dict(made), monkeypatch))
    assert [(rows[0] > 64, runs) for rows, runs in found] == [(False, 1), (True, 0), (False, 1)]
