"""A store's paths as people write them.

Other tiers take URLs, variables and lists in one string. Read as a plain name, each would make a
store on whatever disk holds the working directory, so they are refused unless the folder exists.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvflash.log.files import nearest_existing

PathArgument = str | os.PathLike[str]
_MAX_DRIVES = 64

_URL = "is a URL or a remote path; give a plain path on this machine, such as /mnt/nvme/kv"
_VARIABLE = "holds a variable, which kvflash does not expand; write its value"
_LIST = (
    'is several paths in one; give a list such as ["/mnt/a/kv", "/mnt/b/kv"], or to a command '
    "that takes several, one argument for each"
)
_PATTERN = "is a pattern or a template, which kvflash does not expand; write out each path"
_WRAPPED = "has quotes or white space around it; remove them"

# Pattern, cause, and whether to search only the folders still to be made. The first match counts.
# An existing parent may well be named `lr=1,bs=2`, but one named `s3:` comes from the same mistake.
_FORMS = (
    (r"^[A-Za-z][\w+.@-]*:[/\\]|^file:", _URL, False),
    (r"^\$[\w{(]", _VARIABLE, False),
    (r"[,;:]\s*/|\s/|[,;:\s](~|\.\.?)/|^\[.*\]$", _LIST, False),
    (r"\$[\w{(]|%[A-Za-z_]\w*%|`", _VARIABLE, True),
    (r"[*?]|\{[^{}]*\}|\[\w+-\w+\]", _PATTERN, True),
    (r"[,;]|\n\S", _LIST, True),
    (r"""^["'\s\u2018\u201c\ufeff]|["\s]$""", _WRAPPED, True),
    (r"^[\w-]+=/", "starts with an option's name; give the path alone", True),
)


def parse_paths(paths: Any) -> tuple[Path, ...]:
    given = paths if isinstance(paths, list | tuple) else [paths]
    if not 1 <= len(given) <= _MAX_DRIVES:
        raise ValueError(f"a store has 1 to {_MAX_DRIVES} paths, not {len(given)}")
    parsed: dict[str, Path] = {}
    for path in map(parse_path, given):
        if (real := os.path.realpath(path)) in parsed:
            raise ValueError(f"{parsed[real]} and {path} are the same path")
        parsed[real] = path
    return tuple(parsed.values())


def same_path_in(paths: Sequence[Path], path: Path) -> Path:
    """The one of `paths` that is another name of `path`, or else `path`."""
    real = os.path.realpath(path)
    return next((each for each in paths if os.path.realpath(each) == real), path)


def parse_path(given: Any) -> Path:
    """An absolute path, with `~` expanded."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"a path must be a str or a Path, not {type(given).__name__}")
    if not (text := os.fsdecode(given)):
        raise ValueError("a path cannot be empty")
    try:
        path = Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"the path {text!r} starts with an unknown home; write it out") from None
    for form, cause, only_new in _FORMS:
        if re.search(form, text) and not os.path.lexists(path):
            new_part = str(path.relative_to(nearest_existing(path)))
            if not only_new or re.search(form, new_part):
                raise ValueError(
                    f"the path {text!r} {cause}. If a folder of just that name is meant, "
                    "make it first"
                )
    return path
