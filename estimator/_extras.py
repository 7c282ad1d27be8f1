"""Imports the libraries of optional features, on use."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}, which did not import ({error}). "
            'Install it, or the extra that has it: pip install ".[all]" in a checkout.'
        ) from error
