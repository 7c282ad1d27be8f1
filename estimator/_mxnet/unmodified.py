"""Tells whether MXNet's Python is as the shortcuts know it, so that they may stand in for it."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from . import mx

# The shortcuts repeat what this release's Python does, and are tested against it.
KNOWN_MXNET = mx.__version__.startswith("1.9.")


class NoShortcut(Exception):
    """The plain path must run. `Estimator.explain` shows the reason and the remedy."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


def name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def untouched(kind: type, *methods: str, exact: bool = True) -> Callable[[Any], bool]:
    """A test for an object of this type on which none of these methods has been replaced."""
    if not KNOWN_MXNET:
        return lambda value: False
    read, names = attrgetter(*methods), frozenset(methods)
    originals = read(kind)
    if not all(getattr(kind, name).__module__.startswith("mxnet.") for name in methods):
        return lambda value: False
    return lambda value: (
        (type(value) is kind if exact else isinstance(value, kind))
        and read(type(value)) == originals
        and names.isdisjoint(vars(value))
    )
