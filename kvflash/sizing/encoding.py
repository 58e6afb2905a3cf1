"""The text of a user's file."""

import codecs
import io
import json
from typing import Any

KEEP_BAD_BYTES = "kvflash.keep-bad-bytes"
"""An `errors` like `surrogateescape`, which fails on UTF-16 and UTF-32."""


def _keep_bad_bytes(error: Any) -> tuple[str, int]:
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(KEEP_BAD_BYTES, _keep_bad_bytes)


def open_text(file: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, without its byte-order mark and with LF line ends."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)
