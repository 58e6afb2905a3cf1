import pytest
import transformers

import kvflash


@pytest.fixture
def kv(tmp_path):
    with kvflash.open_sync(tmp_path / "kv", "256MiB") as store:
        yield store


@pytest.fixture(scope="package")
def smollm():
    return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="package")
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
