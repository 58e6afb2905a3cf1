"""An adapter's configuration, which has the same names in every engine."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from kvflash.adapters.backend.writer import parse_labels
from kvflash.core.errors import respell
from kvflash.volume.options import OpenOptions, Options, parse_capacity, refuse_unknown

_STORE_OPTIONS = ("capacity", *(name for name in OpenOptions.__annotations__ if name != "clock"))
JSON_SPELLINGS = {
    r"(resize|shared|compress|write_back)=True": r'"\1": true',
    r'(ram|ioengine)=("\w+")': r'"\1": \2',
    "True or False": "true or false",
}
"""How an engine's configuration spells what the store's errors name."""


@dataclass(frozen=True)
class Settings:
    """Exactly one of `options` and `cluster` is set."""

    options: Options | None
    cluster: str | None
    namespace: str
    labels: dict[str, str]

    @property
    def shared(self) -> bool:
        """Whether all processes of the host use one store, which is then never divided."""
        return bool(self.options and self.options.shared)

    @classmethod
    def parse(cls, config: Mapping[str, Any], others: Collection[str] = ()) -> "Settings":
        """Raises `TypeError` or `ValueError`. The caller reads the `others` itself."""
        try:
            known = ["path", "cluster", "namespace", "labels", *_STORE_OPTIONS, *others]
            refuse_unknown(config, known)
            return cls._parse(config)
        except (TypeError, ValueError) as error:  # The engine's log would not name kvflash.
            raise type(error)(f"kvflash: {respell(str(error), JSON_SPELLINGS)}") from None

    @classmethod
    def _parse(cls, config: Mapping[str, Any]) -> "Settings":
        namespace, cluster = config.get("namespace", ""), config.get("cluster")
        if not isinstance(namespace, str):
            raise TypeError(f"namespace must be text, not {namespace!r}")
        labels = parse_labels(config.get("labels"))
        given = {name: config[name] for name in ("path", *_STORE_OPTIONS) if name in config}
        if cluster is not None:
            if not isinstance(cluster, str) or not cluster:
                raise TypeError(f'cluster must be a name such as "kvflash", not {cluster!r}')
            if given:
                raise ValueError(
                    f"{', '.join(given)} cannot go with cluster; "
                    "a cluster's stores get their options when it is started"
                )
            return cls(None, cluster, namespace, labels)
        if "path" not in given:
            raise ValueError('path is required, such as "path": "/mnt/nvme/kv"')
        path, capacity = given.pop("path"), given.pop("capacity", None)
        options = Options.parse(path, capacity, cast(OpenOptions, given))
        return cls(options, None, namespace, labels)

    def share(self, paths: Sequence[Path], ranks: int) -> "Settings":
        """The settings of one of `ranks` stores, each with an equal share of the budgets."""
        whole = self.options
        if whole is None:
            return self
        budget_bytes = whole.write_budget_bytes
        options = dataclasses.replace(
            whole,
            paths=tuple(paths),
            capacity_bytes=whole.capacity_bytes and parse_capacity(whole.capacity_bytes // ranks),
            ram_bytes=whole.ram_bytes // ranks,
            staging_bytes=whole.staging_bytes // ranks,
            write_budget_bytes=budget_bytes and budget_bytes // ranks,
        )
        return dataclasses.replace(self, options=options)
