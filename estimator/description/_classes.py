"""The classes that a description may name, and the arguments that their objects were made with."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from .. import constraints, handlers

_Class = TypeVar("_Class", bound=type)
CLASSES: dict[str, type] = {
    name: kind
    for module in (handlers, constraints)
    for name in module.__all__
    if isinstance(kind := getattr(module, name), type)
}


def register(cls: _Class) -> _Class:
    """Let descriptions name a class. Its instances then remember their arguments."""
    initialise = cls.__init__  # type: ignore[misc]
    CLASSES[cls.__name__] = cls

    @functools.wraps(initialise)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if type(self) is cls:
            vars(self)["_made_with"] = args, kwargs

    cls.__init__ = remembering  # type: ignore[misc]
    return cls


def arguments_by_name(value: object) -> dict[str, Any] | None:
    """Those that it was made with. None if its class is not registered, or some have no name."""
    kind = type(value)
    if CLASSES.get(kind.__name__) is not kind or "_made_with" not in vars(value):
        return None
    args, kwargs = vars(value)["_made_with"]
    bound = inspect.signature(kind.__init__).bind(value, *args, **kwargs)
    arguments: dict[str, Any] = {}
    for name, given in list(bound.arguments.items())[1:]:
        how = bound.signature.parameters[name].kind
        if how in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
            return None
        arguments.update(given if how is inspect.Parameter.VAR_KEYWORD else {name: given})
    return arguments


def named(known: Mapping[str, Any], name: str) -> Any:
    if name not in known:
        raise ValueError(
            f"The description names {name!r}, which is not among {', '.join(sorted(known))}. "
            "Register a class of your own with estimator.description.register."
        )
    return known[name]
