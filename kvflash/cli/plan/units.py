"""Quantities as the report of `kvflash plan` writes them."""


def bandwidth(bytes_per_s: float) -> str:
    return f"{decimal_size(bytes_per_s)}/s"


def decimal_size(nbytes: float, space: str = " ") -> str:
    """In powers of 1000, as drives are sold."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000:
            return f"{nbytes:.4g}{space}{unit}"
        nbytes /= 1000
    return f"{nbytes:.4g}{space}PB"


def duration(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length_s:
            return f"{seconds / length_s:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def life(years: float | None) -> str:
    if years is None:
        return "no limit"
    return f"{years:,.1f} y" if years >= 1 else duration(years * 365 * 86400)
