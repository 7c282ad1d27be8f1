"""Sums kept on the devices that hold the arrays. Nothing leaves a device until it is read."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._compat import mx
from .._metrics import Kernel, Rule
from . import _graphs
from ._plan import Plan

# Without a stated number of classes, class indices must stay below this.
MAX_CLASSES = 1 << 24
MAX_MATRIX_SIDE = 1 << 14


class Partial(NamedTuple):
    """What the host, or one device, has summed since the last read."""

    sums: np.ndarray
    fault: int = 0
    bad_value: float = 0.0
    notice: bool = False
    failure: Exception | None = None


def reduces_on_device(plan: Plan) -> bool:
    """Counts by class need the number of classes, which bare class indices do not tell."""
    open_ended = {Kernel.CLASS_COUNTS: MAX_CLASSES, Kernel.CONFUSION: MAX_MATRIX_SIDE}
    return not (plan.pred_rule == Rule.INDEX and open_ended.get(plan.kernel) == plan.limit)


@lru_cache(maxsize=256)
def _operator(plan: Plan, wide: bool, context: Any) -> tuple[Any, list[str]]:
    graph = _graphs.build(plan, "float64" if wide else "float32")
    return mx.nd.CachedOp(graph), graph.list_inputs()


class _Lane:
    """One device's accumulator. With `per_update`, it holds a row for each of `updates`."""

    def __init__(self, plan: Plan, context: Any) -> None:
        size = _graphs.HEADER + _graphs.size(plan)
        self.state = mx.nd.zeros((size,), context, dtype="float64")
        self.updates: list[int] = []

    def finish(self) -> Partial:
        try:
            state = self.state.asnumpy()
        except mx.MXNetError as error:
            return Partial(np.empty(0), failure=error)
        (fault, bad_value, notice), sums = state[: _graphs.HEADER], state[_graphs.HEADER :]
        if self.updates:
            rows = sums.reshape(-1, 4)[-len(self.updates) :]
            sums = np.zeros((self.updates[-1] + 1, 4))
            np.add.at(sums, self.updates, rows)
        return Partial(sums.ravel(), int(fault), bad_value, bool(notice))


class DeviceSums:
    def __init__(self) -> None:
        self._lanes: dict[tuple[Any, int], _Lane] = {}
        self._full: list[_Lane] = []

    def add(self, plan: Plan, label: Any, pred: Any, update: int) -> None:
        context = pred.context
        if label is not None and (label_context := label.context) != context:
            if label_context.device_type == "gpu" and context.device_type != "gpu":
                context, pred = label_context, pred.as_in_context(label_context)
            else:
                label = label.as_in_context(context)
        wide = pred.dtype in (np.float64, np.int32, np.int64)
        operator, names = _operator(plan, wide, context)
        key = (context, _graphs.size(plan))
        was_recording = mx.autograd.set_recording(False)
        try:
            lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(plan, context))
            inputs = {"label": label, "pred": pred, "state": lane.state}
            lane.state = operator(*(inputs[name] for name in names))
        finally:
            mx.autograd.set_recording(was_recording)
        if plan.per_update:
            lane.updates.append(update)
            if 4 * len(lane.updates) == key[1]:
                self._full.append(self._lanes.pop(key))

    def finish(self) -> list[Partial]:
        return [lane.finish() for lane in (*self._full, *self._lanes.values())]
