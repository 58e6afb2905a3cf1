"""Lets a wrapper pass transformers' checks of a model's class name."""

import functools


@functools.cache
def renamed(cls: type, name: str) -> type:
    """A subclass of `cls` with another name, for a wrapper to give as its `__class__`.

    `pipeline` looks that name up among the models that it supports. The model's own class would
    pass too, but `isinstance` would then take the wrapper for a `torch.nn.Module`.
    """
    return type(name, (cls,), {"__module__": cls.__module__})
