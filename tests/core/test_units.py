import pytest

from kvflash.core.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("500GiB", 500 << 30), (" 1.5 mib", 3 << 19), ("2G", 2 << 30), ("2GB", 2 * 10**9), ("7", 7)],
)
def test_sizes_are_read_as_people_write_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    "size", ["", "lots", "-1GiB", "1,5GiB", "1 GiG", "nan", -1, 1.5, True, None]
)
def test_nonsense_size_is_refused_by_name(size):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        parse_size(size, "capacity")


def test_durations_are_read_as_people_write_them():
    assert [parse_duration(d) for d in ("3d", "90s", "1.5h", 0.25)] == [259200, 90, 5400, 0.25]


@pytest.mark.parametrize("duration", [0, -1, "0s", "soon", float("nan"), float("inf"), True])
def test_nonsense_duration_is_refused(duration):
    with pytest.raises((TypeError, ValueError)):
        parse_duration(duration)


def test_sizes_are_printed_in_the_largest_unit():
    assert [format_size(n) for n in (12, 1536, 500 << 30)] == ["12 B", "1.5 KiB", "500 GiB"]
