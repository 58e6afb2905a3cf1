"""Blocks are shared by models that compute the same KV, and by no others."""

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter

from kvflash.adapters.transformers import CachedModel, PagedModel, UncachedWarning
from tests.adapters.models import assert_identical, run, run_from_ram, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::kvflash.adapters.transformers.UncachedWarning")


def restored(cached):
    """Also checks the output against the model as it is now."""
    output = run(cached, tokens(70))
    assert_identical(output, run_from_ram(cached._model, tokens(70), 64))
    return cached.report.cached_tokens


def weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def lora():
    return peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)


def test_checkpoint_hits_from_another_folder_but_not_once_a_weight_changes(kv, tmp_path):
    model = tiny()
    for folder in ("a", "b"):
        model.save_pretrained(tmp_path / folder)
    assert restored(CachedModel(load(tmp_path / "a"), kv)) == 0
    assert restored(CachedModel(load(tmp_path / "b"), kv)) == 64
    weight(model).data[3, 5] += 1e-3
    model.save_pretrained(tmp_path / "a")
    assert restored(CachedModel(load(tmp_path / "a"), kv)) == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}},
        {"rms_norm_eps": 0.1},
        {"hidden_act": "gelu"},
    ],
)
def test_same_weights_with_another_config_miss(kv, changes):
    assert torch.equal(weight(tiny()), weight(tiny(**changes)))
    assert [restored(CachedModel(m, kv)) for m in (tiny(), tiny(**changes), tiny())] == [0, 0, 64]


def test_dtypes_of_one_size_do_not_mix(kv):
    assert [restored(CachedModel(m, kv)) for m in (tiny().half(), tiny().bfloat16())] == [0, 0]


def test_tenants_share_nothing(kv):
    assert [restored(CachedModel(tiny(), kv, salt=salt)) for salt in "aba"] == [0, 0, 64]


EDITS = {
    "one value": lambda model: weight(model).detach()[3, 5].add_(1),
    "through data": lambda model: weight(model).data.mul_(2),
    "state dict": lambda model: model.load_state_dict(tiny(initializer_range=0.1).state_dict()),
    "cast": lambda model: model.bfloat16(),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "attention kernel": lambda model: model.set_attn_implementation("eager"),
    "adapter": lambda model: model.add_adapter(lora()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_model_edited_after_wrapping_misses(kv, edit):
    model = tiny()
    cached = CachedModel(model, kv)
    assert [restored(cached), restored(cached)] == [0, 64]
    EDITS[edit](model)
    model.eval()
    assert [restored(cached), restored(cached)] == [0, 64]


def test_each_lora_adapter_has_its_own_blocks(kv):
    model = peft.get_peft_model(tiny(), lora(), adapter_name="first")
    model.add_adapter("second", lora())
    cached = CachedModel(model.eval(), kv)
    assert restored(cached) == 0
    model.set_adapter("second")
    assert restored(cached) == 0
    with model.disable_adapter():
        assert restored(cached) == 0
    model.set_adapter("first")
    assert restored(cached) == 64
    model.merge_adapter()
    assert restored(cached) == 0


UNCOUNTED_EDITS = {
    "first value": lambda table: table[0, 0].add_(1),
    "middle value": lambda table: table[77, 5].add_(1),
    "last value": lambda table: table[-1, -1].add_(1),
    "two signs": lambda table: table[5:7, 1].neg_(),
    "two rows exchanged": lambda table: table[5:7].copy_(table[5:7].flip(0)),
}


@pytest.mark.parametrize("edit", UNCOUNTED_EDITS)
def test_edit_of_a_few_values_that_torch_does_not_count_misses(kv, edit):
    model = tiny(vocab_size=2000)
    cached = CachedModel(model, kv)
    assert [restored(cached), restored(cached)] == [0, 64]
    UNCOUNTED_EDITS[edit](model.get_input_embeddings().weight.data)
    assert [restored(cached), restored(cached)] == [0, 64]


def test_lora_adapter_reloaded_in_place_misses(kv, tmp_path):
    model = peft.get_peft_model(tiny(), lora()).eval()
    model.save_pretrained(tmp_path / "old")
    weight = model.base_model.model.model.layers[0].self_attn.k_proj.lora_A["default"].weight
    weight.data[1, 3] += 1
    model.save_pretrained(tmp_path / "new")
    cached, hits = CachedModel(model, kv), []
    for name in "old", "new", "old", "new":
        hotswap_adapter(model, tmp_path / name, "default", torch_device="cpu")
        hits.append(restored(cached))
    assert hits == [0, 0, 64, 64]


def test_weights_updated_during_a_call_leave_no_blocks(kv):
    model = tiny()

    def update(input_ids, scores):
        weight(model).data.mul_(1.1)
        return scores

    cached = CachedModel(model, kv)
    with pytest.warns(UncachedWarning, match="changed during the call"):
        run(cached, tokens(62), logits_processor=[update])
    assert (len(kv), cached.report.stored_tokens) == (0, 0)


def test_pool_stores_no_block_that_updated_weights_computed(kv, caplog):
    paged = PagedModel(model := tiny(), kv, capacity="1MiB")
    prompt = tokens(96)[0].tolist()
    with paged.open() as sequence:
        paged.step([sequence], [prompt[:32]])
        paged.pool.flush()
        weight(model).data.mul_(2)
        paged.step([sequence], [prompt[32:]])
    paged.pool.flush()
    assert [key in kv for key in paged.pool.namespace.keys(prompt)] == [True, False, False]
    assert "make a new PagedModel" in caplog.text
