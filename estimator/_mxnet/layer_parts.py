"""What one of Gluon's layers consists of, apart from the layers inside it."""

from __future__ import annotations

import weakref

from . import Block, Parameter


def is_a(block: Block, *kinds: str) -> bool:
    """Like `isinstance`, by the names of MXNet's classes, which move between its releases."""
    bases = type(block).__mro__
    return any(x.__name__ in kinds and x.__module__.startswith("mxnet.") for x in bases)


def children_of(block: Block) -> dict[str, Block]:
    children = block._children.items()
    return {key: x() if isinstance(x, weakref.ref) else x for key, x in children}


def attribute_parameters(block: Block) -> dict[str, Parameter]:
    """The parameters that are the block's own attributes, by the names of those."""
    return dict(block._reg_params)


def scales_and_centres(norm: Block) -> tuple[bool, bool]:
    """A normalisation layer's `scale` and `center` arguments."""
    settings = norm._kwargs
    if "fix_gamma" in settings:
        return not settings["fix_gamma"], norm.beta._differentiable
    return settings.get("scale", True), settings.get("center", True)


def flattens(block: Block) -> bool:
    """Whether this is a dense layer that flattens its input first."""
    return is_a(block, "Dense") and block._flatten
