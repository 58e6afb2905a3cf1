"""The text of a user's file."""

import io
import json


def open_text(file: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, without its byte-order mark and with LF line ends."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)
