"""Keeps Python from running far ahead of MXNet's engine."""

from __future__ import annotations

from collections import deque
from typing import Any

from . import NDArray

# Enough to keep the engine busy, and few enough that the batches waiting in it stay small.
_STEPS_IN_FLIGHT = 2


class Throttle:
    """Bounds the engine's queue, by waiting for the result of a step that is long under way."""

    def __init__(self, runs_ahead: bool) -> None:
        self._depth = _STEPS_IN_FLIGHT if runs_ahead else 0
        self._results: deque[Any] = deque()

    def add(self, result: Any) -> None:
        self._results.append(result)
        if len(self._results) > self._depth:
            oldest = self._results.popleft()
            for array in oldest if isinstance(oldest, (list, tuple)) else [oldest]:
                if isinstance(array, NDArray):
                    array.wait_to_read()
