"""Reads the settings of a graph's node, with the types and defaults that its operator declares."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from typing import Any

from . import LIBRARY, mx


def settings_of(operator: str, written: Mapping[str, str]) -> dict[str, Any]:
    """Every setting of the operator, as a Python value. `written` has those that the node gives."""
    settings = {}
    for name, declaration in _declarations(operator).items():
        kind, _, default = declaration.partition("default=")
        if not kind.startswith(("NDArray", "Symbol")):
            settings[name] = _parsed(written.get(name, default.strip("'")).strip(), kind)
    return settings


def _declarations(operator: str) -> dict[str, str]:
    """Each argument's declaration, such as "boolean, optional, default=1", by its name."""
    handle, count = ctypes.c_void_p(), ctypes.c_uint()
    texts = [ctypes.byref(ctypes.c_char_p()) for _ in range(4)]
    names, declarations, _ = lists = [ctypes.POINTER(ctypes.c_char_p)() for _ in range(3)]
    mx.base.check_call(LIBRARY.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    mx.base.check_call(
        LIBRARY.MXSymbolGetAtomicSymbolInfo(
            handle, *texts[:2], ctypes.byref(count), *map(ctypes.byref, lists), *texts[2:]
        )
    )
    return {names[i].decode(): declarations[i].decode() for i in range(count.value)}


def _parsed(text: str, kind: str) -> Any:
    if text in ("None", ""):
        return None
    if kind.startswith("boolean"):
        return text.lower() in ("true", "1")
    if kind.startswith(("Shape", "tuple")):
        element = "float" if "float" in kind or "double" in kind else "int"
        return tuple(_parsed(each, element) for each in re.findall(r"[^\s,()\[\]]+", text))
    if kind.startswith(("int", "long")):
        return int(text.rstrip("L"))  # Python 2 wrote 3L
    return float(text) if kind.startswith(("float", "double")) else text
