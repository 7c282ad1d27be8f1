"""Tells whether the user has changed an object of MXNet's, and has the fast paths' exceptions.

A fast path does the work of some of MXNet's Python methods without calling them. That is right only
while those methods are MXNet's own.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

from . import Parameter, mx

# The fast paths repeat what this release's Python does, and are tested against it.
KNOWN_MXNET = mx.__version__.startswith("1.9.")


class Unsupported(Exception):
    """A fast path cannot serve, so the eager path must run.

    It never reaches the user as an exception. `Estimator.explain` shows its reason and remedy.
    """

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def detached(self) -> Unsupported:
        """A copy without the traceback, which would keep a batch and an estimator alive."""
        return type(self)(self.reason, self.remedy)


class NotYet(Unsupported):
    """The fast path can serve, but only after the eager path has run first."""

    def __init__(self, reason: str = "The first steps are eager.", remedy: str = "") -> None:
        super().__init__(reason, remedy)


class Disagreement(Unsupported):
    """A trial found that the compiled path gives other results than the eager one."""

    def __init__(
        self, reason: str, remedy: str = "Please report it, with the net and the device."
    ) -> None:
        super().__init__(reason, remedy)


def name_of(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def unmodified_check(kind: type, *methods: str, exact: bool = True) -> Callable[[object], bool]:
    """Make a test of whether an object is a `kind` whose `methods` are all MXNet's own.

    The test fails if one is replaced on the class, in a subclass or on the object itself. It always
    fails on a release of MXNet that the fast paths do not know. With `exact`, it fails for any
    subclass.
    """
    if not KNOWN_MXNET or not all(is_mxnets(getattr(kind, name)) for name in methods):
        return lambda value: False
    read, names = attrgetter(*methods), frozenset(methods)
    originals = read(kind)
    return lambda value: (
        (type(value) is kind if exact else isinstance(value, kind))
        and read(type(value)) == originals
        and names.isdisjoint(vars(value))
    )


def is_mxnets(function: object) -> bool:
    """Judge by the function's globals, as a wrapper copies the `__module__` of what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("mxnet.")


_is_unmodified_parameter = unmodified_check(
    mx.gluon.Parameter, "data", "list_data", "grad", "list_grad", "_check_and_get", exact=False
)


def check_parameter(parameter: Parameter) -> None:
    """Raise `Unsupported` if the parameter's methods might not return just its own arrays."""
    if not _is_unmodified_parameter(parameter):
        raise Unsupported(
            f"{parameter.name} is a {name_of(parameter)} that computes its value or its gradient.",
            "Use a plain Parameter, and do that in the block's hybrid_forward.",
        )
