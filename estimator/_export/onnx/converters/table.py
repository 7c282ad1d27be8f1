"""The table that the converters enter themselves in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Union

# A converter takes a `Node` and its inputs, and returns the names of its outputs. It raises
# `NotImplementedError` for a setting that has no ONNX form.
Converter = Callable[..., Union[str, Sequence[str]]]

CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def enter(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return enter
