"""Describes what programs can rely on, in the lines of surface.txt."""

import argparse
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path
from unittest import mock

import pytest

MODULES = [
    "kvflash",
    "kvflash.adapters.prometheus",
    "kvflash.adapters.ray",
    "kvflash.adapters.transformers",
    "kvflash.paged",
]
_MADE_BY_CALLS = {
    *("Store", "SyncStore", "Stats", "Report", "Client", "SyncClient"),
    *("PoolStats", "PagedSequence"),
}
# No doc names these. They have no underscore because their package's other modules call them.
_INTERNAL = {
    *("PagePool.on_device", "PagePool.read", "PagedSequence.check", "PagedSequence.publish"),
    *("Layout.describe", "Layout.is_finite", "Plane.token_bytes", "PagePool.offload_only_while"),
    *("PagePool.note_used", "PagePool.note_closed"),
}
_PROTOCOL = {"__call__", "__len__", "__contains__", "__enter__", "__aenter__"}


def assert_pinned(subject, lines):
    """Fails for what a release had and this build lacks, and for what is new and not listed."""
    text = (Path(__file__).parent / "surface.txt").read_text()
    pinned = {line for line in text.splitlines() if line.startswith(f"{subject}: ")}
    found = {f"{subject}: {line}" for line in lines}
    changes = [f"- {line}" for line in pinned - found] + [f"+ {line}" for line in found - pinned]
    assert not changes, "\n".join(["surface.txt differs:", *sorted(changes)])


def assert_json_pinned(command, output):
    assert_pinned(f"{command}, JSON", _fields(output))


def _fields(value, path=""):
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields(each, f"{path}.{name}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for each in value:
            yield from _fields(each, f"{path}[]")
    else:
        yield path


def names(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        yield from _class(name, value) if inspect.isclass(value) else [name + _signature(value)]


def _class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if issubclass(kind, BaseException):
        yield f"{name} is {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    yield name if name in _MADE_BY_CALLS else name + _signature(kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(kind) if f.name[0] != "_")
    for base in kind.__mro__:
        for member, value in vars(base).items() if base.__module__.startswith("kvflash") else ():
            if (member[0] != "_" or member in _PROTOCOL) and f"{name}.{member}" not in _INTERNAL:
                yield f"{name}.{member}{_signature(value) if inspect.isfunction(value) else ''}"


def _signature(function):
    def bare(parameter):
        default = parameter.default
        if " at 0x" in repr(default):
            default = type(default).__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [bare(p) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return f"{text} async" if inspect.iscoroutinefunction(function) else text


def flags(main, *arguments):
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        pytest.raises(SystemExit),
    ):
        parse.side_effect = SystemExit
        main(list(arguments))
    return _flags(parse.call_args.args[0])


def _flags(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict) and not action.option_strings:
            for name, command in action.choices.items():
                yield from (f"{name} {line}" for line in _flags(command))
        elif action.dest != "help":
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield from [f"{flag}={choice}" for choice in action.choices or ()] or [flag]
