"""The rule for which KV may outlive a process, and the description that keys are derived from.

Every setting of an engine counts unless its adapter lists it as harmless. A list of those that
matter would lag behind the engine's releases, and each omission would be a wrong answer. An
omission from the harmless ones only costs hits.
"""

import dataclasses
import enum
import logging
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from kvflash.adapters.backend import weights

logger = logging.getLogger("kvflash")

# Where a configuration came from does not change what it computes.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
# Kubernetes gives each pod these for each service, such as VLLM_SERVICE_HOST for one named "vllm".
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_(TCP|UDP|SCTP)\w*)")


class Harmless:
    """Names that do not change the KV. In `names`, which spaces separate, `*` matches any text."""

    def __init__(self, names: str) -> None:
        self._pattern = re.compile("|".join(map(re.escape, names.split())).replace(r"\*", ".*"))

    def __contains__(self, name: str) -> bool:
        return bool(self._pattern.fullmatch(name))


class Identity:
    """Describes what an engine's KV depends on, and notes each part that cannot be established.

    The descriptions are JSON values for a `Scope`. Call `seal` last, and add its result too.
    """

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._doubts: list[str] = []

    def checkpoint(
        self,
        model: str,
        revision: str | None = None,
        cache: str | None = None,
        load_format: str = "auto",
    ) -> object:
        """Reads a model's or an adapter's files and gives their digest, or else its name."""
        try:
            return weights.identify(model, revision, cache, load_format)
        except weights.UnknownWeightsError as error:
            self.doubt(str(error))
            return [model, revision and str(revision), error.digest]

    def settings(self, values: Any, harmless: Harmless) -> object:
        """All fields of a dataclass, or items of a mapping, that are not `harmless`.

        A nested one is named with dots, as in `cache_config.block_size`. A setting that names a
        file counts by the file's contents.
        """
        return self._describe(values, "", harmless)

    def variables(self, prefixes: tuple[str, ...], harmless: Harmless) -> object:
        """All environment variables that start with one of the `prefixes` and are not harmless."""
        own = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(prefixes) and not _SERVICE_LINK.fullmatch(name)
        }
        return self.settings(own, harmless)

    def doubt(self, reason: str) -> None:
        """Notes that something that affects KV is unknown. `reason` is a clause for the log."""
        self._doubts.append(reason)

    def seal(self) -> str:
        """Random text if a part is unknown and no `namespace` vouches for it, and else empty."""
        if self._namespace or not self._doubts:
            return ""
        logger.warning(
            "kvflash: no restart or other engine will hit on this engine's KV, because %s. To keep "
            'it, add "namespace": "NAME" to kvflash\'s options, and change NAME whenever that does',
            ", and ".join(dict.fromkeys(self._doubts)),
        )
        return uuid.uuid4().hex

    def _describe(self, value: Any, name: str, harmless: Harmless) -> object:
        if isinstance(value, type):
            return repr(value)
        if dataclasses.is_dataclass(value):
            value = _attributes(value)
        elif hasattr(value, "tolist"):  # The text of an array or a tensor is rounded and cut short.
            value = value.tolist()
        elif hasattr(value, "to_dict"):  # A configuration of transformers.
            value = value.to_dict()
        if isinstance(value, Mapping):
            prefix = name and f"{name}."
            return {
                str(key): self._describe(item, f"{prefix}{key}", harmless)
                for key, item in value.items()
                if key not in _PROVENANCE and f"{prefix}{key}" not in harmless
            }
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._describe(item, name, harmless) for item in value]
            return items if isinstance(value, list | tuple) else sorted(items, key=repr)
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, str | PurePath):
            return self.checkpoint(str(value)) if os.path.isfile(value) else str(value)
        if value is None or isinstance(value, int | float):
            return value
        if " at 0x" in (text := repr(value)):
            self.doubt(f"the setting {name} is an object whose contents kvflash cannot read")
            return type(value).__qualname__
        return text


def _attributes(config: Any) -> dict[str, object]:
    """A dataclass's fields, and the public attributes that it was given later but did not cache."""
    added = [name for name in getattr(config, "__dict__", ()) if not hasattr(type(config), name)]
    names = [field.name for field in dataclasses.fields(config)]
    names += [name for name in added if not name.startswith("_")]
    return {name: getattr(config, name, None) for name in names}
