"""An adapter's configuration, which has the same names in every engine."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from kvflash.adapters.backend.writer import parse_labels
from kvflash.adapters.wishes import KeepLimits
from kvflash.core.errors import Error, respell
from kvflash.volume.options import OpenOptions, Options, refuse_unknown

_STORE_OPTIONS = ("capacity", *(name for name in OpenOptions.__annotations__ if name != "clock"))
_JSON_SPELLINGS = {
    r"(resize|shared|compress|write_back)=True": r'"\1": true',
    r'(ram|ioengine)=("\w+")': r'"\1": \2',
    "True or False": "true or false",
}
"""How an engine's configuration spells what the store's errors name."""


@contextlib.contextmanager
def engine_errors() -> Iterator[None]:
    """Words a refusal for an engine's log: it names kvflash, and spells options as JSON does."""
    try:
        yield
    except (Error, TypeError, ValueError) as error:
        text = respell(str(error).removeprefix("kvflash: "), _JSON_SPELLINGS)
        error.args = (f"kvflash: {text}",)
        raise


def parse_namespace(config: Mapping[str, Any]) -> str:
    if not isinstance(namespace := config.get("namespace", ""), str):
        raise TypeError(f"namespace must be text, not {namespace!r}")
    return namespace


@dataclass(frozen=True)
class Settings:
    """Exactly one of `options` and `cluster` is set."""

    options: Options | None
    cluster: str | None
    namespace: str
    labels: dict[str, str]
    keep_limits: KeepLimits

    @property
    def store_name(self) -> str:
        """What metrics call the store."""
        return str(self.options.paths[0] if self.options else self.cluster)

    @property
    def is_local(self) -> bool:
        """Whether this process has the store to itself, with no server and no cluster."""
        return bool(self.options and not self.options.shared)

    @classmethod
    @engine_errors()
    def parse(cls, config: Mapping[str, Any], others: Collection[str] = ()) -> "Settings":
        """Raises `TypeError` or `ValueError`. `others` are options that the caller reads itself."""
        own = ("path", "cluster", "namespace", "labels", *KeepLimits.OPTIONS)
        refuse_unknown(config, [*own, *_STORE_OPTIONS, *others])
        keep_limits = KeepLimits.parse(config)
        namespace, labels = parse_namespace(config), parse_labels(config.get("labels"))
        given = {name: config[name] for name in ("path", *_STORE_OPTIONS) if name in config}
        if (cluster := config.get("cluster")) is not None:
            if not isinstance(cluster, str) or not cluster:
                raise TypeError(f'cluster must be a name such as "kvflash", not {cluster!r}')
            if given:
                raise ValueError(
                    f"{', '.join(given)} cannot go with cluster; "
                    "a cluster's stores get their options when it is started"
                )
            return cls(None, cluster, namespace, labels, keep_limits)
        if "path" not in given:
            raise ValueError('path is required, such as "path": "/mnt/nvme/kv"')
        path, capacity = given.pop("path"), given.pop("capacity", None)
        options = Options.parse(path, capacity, cast(OpenOptions, {"shared": True} | given))
        return cls(options, None, namespace, labels, keep_limits)
