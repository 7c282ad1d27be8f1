"""The translations that MXNet's exporter lacks or gets wrong. They stand before its own."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    detection,
    images,
    indexing,
    linear,
    normalization,
    pooling,
    recurrent,
    reductions,
    sequences,
    shapes,
)
from .table import CONVERTERS

__all__ = ["CONVERTERS"]
