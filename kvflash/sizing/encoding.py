"""The encoding of a user's text file."""

import codecs


def encoding_of(start: bytes) -> str:
    """By the byte-order mark in a file's first four bytes."""
    # UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "UTF-32"
    return "UTF-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "UTF-8"
