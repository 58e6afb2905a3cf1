"""The releases of other projects that the adapters are tested with."""

import functools
import logging
from importlib import import_module, metadata
from typing import Any

logger = logging.getLogger("kvflash")

TESTED = {
    "lmcache": ("0.5.6", "0.5.7.post1"),
    "ray": ("2.60.1",),
    "sglang": ("1.0.1",),
    "transformers": ("5.17.0", "5.19.0", "5.25.1", "5.27.1"),
    "vllm": ("0.35.0", "0.36.0"),
}


@functools.cache
def warn_if_untested(distribution: str) -> None:
    """Warns, once in a process, unless the installed release is one of the tested ones."""
    # What follows a "+" names a build of the same release, such as "cu130".
    if (version := _installed(distribution)).partition("+")[0] not in TESTED[distribution]:
        logger.warning(
            "kvflash: %s %s has not been tested with kvflash, and may not work. Tested: %s",
            distribution,
            version,
            ", ".join(TESTED[distribution]),
        )


def require(distribution: str, missing: list[str]) -> None:
    """Stops start-up if the installed release lacks anything that an adapter relies on."""
    if missing:
        raise RuntimeError(
            f"kvflash cannot work with {distribution} {_installed(distribution)}, which lacks "
            f"{', '.join(missing)}. Install a tested release: {', '.join(TESTED[distribution])}"
        )


def import_class(distribution: str, package: str, modules: dict[str, str], name: str) -> Any:
    """Imports an adapter's class at first use. `modules` has the module of each, in `package`."""
    if name not in modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{package}.{modules[name]}"), name)
    except ImportError as error:
        if (error.name or "").startswith(f"{distribution}."):
            require(distribution, [f"an interface that kvflash imports ({error})"])
        raise


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # It runs from a source tree.
        return "of an unknown version"
