import numpy as np
import pytest
import torch

from kvflash.core.finite import count_without_nan_vector, is_finite

NARROW = ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"]
NARROW += ["float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.mark.parametrize("name", NARROW)
def test_every_value_is_judged_as_torch_judges_it(name):
    dtype = getattr(torch, name)
    words = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    expected = torch.from_numpy(words).view(dtype).float().isfinite().tolist()
    assert [is_finite(word.tobytes(), name) for word in words] == expected
    assert is_finite(words[expected], str(dtype))


@pytest.mark.parametrize("name", [*NARROW, "float32", "float64"])
@pytest.mark.parametrize("count", [1, 131, (1 << 20) + 3])
def test_one_bad_value_is_found_wherever_it_lies(name, count):
    dtype = getattr(torch, name)
    values = torch.full([count], torch.finfo(dtype).max, dtype=torch.float64).to(dtype)
    assert is_finite(values, name)
    for position in {0, count // 2, count - 1}:
        for bad in ["nan"] if "fn" in name else ["nan", "inf", "-inf"]:
            spoiled = values.clone()
            spoiled[position] = torch.tensor(float(bad)).to(dtype)
            assert not is_finite(spoiled, name)
            assert not is_finite([values, b"", spoiled], name)


def test_memory_need_not_be_aligned():
    data = memoryview(b"\0" + np.array([1] * 99 + [np.inf], "f4").tobytes())
    assert is_finite(data[1:-4], "float32")
    assert not is_finite(data[1:], "float32")


def test_integers_are_finite():
    assert is_finite(b"\xff" * 64, "torch.uint8")


def test_part_of_a_value_and_strided_memory_are_refused():
    with pytest.raises(ValueError, match="3 bytes does not hold whole values of 2"):
        is_finite(b"abc", "float16")
    with pytest.raises(ValueError, match="contiguous"):
        is_finite(np.zeros(8, "f2")[::2], "float16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_vector_of_nan_is_found_at_any_place_and_random_bytes_have_none(dtype):
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8))
    assert count_without_nan_vector([noise.numpy()], dtype) and not is_finite(noise, dtype)
    for start in range(129):
        values = torch.zeros(192)
        values[start : start + 64] = float("nan")
        raw = values.to(getattr(torch, dtype)).view(torch.uint8).numpy()
        assert not count_without_nan_vector([[b"", raw]], dtype), start
