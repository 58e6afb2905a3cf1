"""The limit on the files of a model's folder that are parsed whole."""

import os

import pytest

from kvflash.sizing.user_files import check_model_folder
from tests.support import MIB


@pytest.mark.parametrize("name", ["tokenizer.model.v3", "vocab.bpe", "generation_config.json"])
def test_large_file_is_refused_unless_it_holds_weights(tmp_path, name):
    for file in (tmp_path / "model.safetensors", tmp_path / name):
        check_model_folder(tmp_path)
        file.touch()
        os.truncate(file, 256 * MIB + 1)
    with pytest.raises(ValueError, match=f"{name} is over the limit"):
        check_model_folder(tmp_path)
