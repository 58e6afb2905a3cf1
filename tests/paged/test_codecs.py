"""The codecs, through a layout of one layer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvflash.paged.codecs import Codec
from kvflash.paged.layout import Layout, Plane

NAMES = ["fp8", "int8", "int4"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
each_codec = pytest.mark.parametrize("name", NAMES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def encoded(name, values):
    blocks, heads, tokens, channels = values.shape
    layout = Layout((Plane(heads, channels, values.dtype),) * 2, tokens, values.device, codec=name)
    # Rows at an odd address, with a byte on each side that must stay.
    memory = values.new_full((blocks, layout.block_bytes + 2), 0xA5, dtype=torch.uint8)
    layout.encode([values, values], memory[:, 1:])
    assert (memory[:, [0, -1]] == 0xA5).all()
    return layout, memory[:, 1:-1]


def round_trip(name, values):
    """The values as they come back when they are keys, and when they are values."""
    layout, rows = encoded(name, values)
    planes = [torch.empty_like(values), torch.empty_like(values)]
    layout.decode(rows, planes)
    return planes


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_within_half_a_step(name, values):
    exact = values.double()
    for back, axis in zip(round_trip(name, values), (2, 3), strict=True):
        largest = exact.abs().amax(axis, keepdim=True)
        if name == "fp8":
            bound = exact.abs() / 16 + largest / 448 / 2**10
        else:
            spread = exact.amax(axis, keepdim=True) - exact.amin(axis, keepdim=True)
            # The centre is a bfloat16, and its rounding widens the range.
            bound = (spread + largest / 128) / {"int8": 255, "int4": 15}[name] / 1.97
        info = torch.finfo(values.dtype)
        rounding = (exact.abs() + bound) * info.eps / 2 + info.tiny * info.eps + 1e-38
        assert ((back.double() - exact).abs() <= bound + rounding + largest * 1e-6).all()


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(NAMES),
    dtype=st.sampled_from(DTYPES),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    power=st.integers(-40, 38),
    offset=st.sampled_from([0, 3, -50]),
    seed=st.integers(0, 99),
)
def test_values_of_any_size_come_back_within_half_a_step(name, dtype, shape, power, offset, seed):
    limit = torch.finfo(dtype).max
    values = (normal(*shape, seed=seed).double() + offset) * 10.0**power
    assert_within_half_a_step(name, values.clamp(-limit, limit).to(dtype))


@each_codec
@each_dtype
def test_largest_finite_values_stay_finite(name, dtype):
    values = torch.tensor([[[[1, -1, 1], [1, 0, -1], [1, 1, 1]]]]) * torch.finfo(dtype).max
    for back in round_trip(name, values.to(dtype)):
        torch.testing.assert_close(back.double(), values.double(), rtol=0, atol=values.max() / 14)


@each_codec
@each_dtype
@pytest.mark.parametrize("value", [0.0, -3.5])
def test_equal_values_come_back_exactly(name, dtype, value):
    values = torch.full((2, 2, 5, 3), value, dtype=dtype)
    assert all(torch.equal(back, values) for back in round_trip(name, values))


@each_codec
@each_dtype
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_value_that_is_not_finite_turns_its_group_to_nan_and_no_other(name, dtype, bad):
    values = normal(2, 2, 4, 6).to(dtype)
    keys, others = round_trip(name, values)
    keys[1, 0, :, 3] = others[1, 0, 2, :] = torch.nan
    values[1, 0, 2, 3] = bad
    found = round_trip(name, values)
    torch.testing.assert_close(found, [keys, others], rtol=0, atol=0, equal_nan=True)


@each_codec
def test_outlier_channel_of_keys_and_token_of_values_cost_the_others_nothing(name):
    values = normal(1, 2, 32, 16)
    keys, others = round_trip(name, values)
    loud_channel, loud_token = values.clone(), values.clone()
    loud_channel[..., 0] *= 1000
    loud_token[:, :, 0] *= 1000
    assert torch.equal(round_trip(name, loud_channel)[0][..., 1:], keys[..., 1:])
    assert torch.equal(round_trip(name, loud_token)[1][:, :, 1:], others[:, :, 1:])


@each_codec
def test_encoding_leaves_the_models_kv_alone(name):
    values = normal(2, 2, 4, 4).requires_grad_()
    encoded(name, values)
    assert torch.equal(values, normal(2, 2, 4, 4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@each_codec
def test_codecs_run_on_a_gpu(name):
    assert_within_half_a_step(name, normal(3, 2, 32, 64).bfloat16().cuda())


@pytest.mark.parametrize(
    ("name", "keys", "values"),
    [
        # Radii 1, 2, 4; then 448 is 7e and -448 is fe. As values: radius 4; 112, -224, 448.
        ("fp8", "803f 0040 8040 7e fe 7e", "8040 6e f6 7e"),
        # Radii 0 and centres 1, -2, 4; the middle level. As values: radius 3, centre 1.
        ("int8", "0000 0000 0000 803f 00c0 8040 80 80 80", "4040 803f 80 00 ff"),
        ("int4", "0000 0000 0000 803f 00c0 8040 88 08", "4040 803f f8 00"),
    ],
)
def test_stored_bytes_are_fixed(name, keys, values):
    _, rows = encoded(name, torch.tensor([[[[1.0, -2.0, 4.0]]]]))
    assert bytes(rows[0].tolist()) == bytes.fromhex(keys + values)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["int2"], ValueError, "choose from fp8, int8, int4"),
        ([8], TypeError, "such as 'int8'"),
        (["int8", 4], TypeError, r"such as range\(4\)"),
        (["int8", "12"], TypeError, "must be numbers"),
        (["int8", []], ValueError, "one or more"),
        (["int8", [-1]], ValueError, "from 0 up"),
    ],
)
def test_bad_codec_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Codec(*arguments)
