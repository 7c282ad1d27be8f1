"""A copy of a net's weights, held in memory."""

from __future__ import annotations

from typing import Any

from .._mxnet import Model, mx
from .._mxnet.arrays import map_arrays
from .._mxnet.parameters import arrays_of, host_copies, structural_names
from .._mxnet.trainers import put_weights
from .monitor import Monitor
from .state import Run


class BestWeights:
    """The weights that had the monitor's best value, taken when that value was measured."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._value = monitor, monitor.worst
        self._weights: dict[str, list[Any]] = {}

    def offer_latest(self, model: Model, run: Run) -> None:
        """After an evaluation, which may fall between the moments at which the handler looks."""
        series = run.history.get(self._monitor.name)
        if series and series.batches[-1] == run.position.batch:
            self.offer(model, run, series[-1])

    def offer(self, model: Model, run: Run, value: float) -> None:
        if self._monitor.improves(value, self._value):
            parameters = structural_names(model.net).items()
            with run.handlers.evaluated_weights():
                self._weights = {name: host_copies(p) for name, p in parameters if arrays_of(p)}
            self._value = value

    def restore(self, model: Model) -> None:
        parameters = structural_names(model.net)
        put_weights(model.trainer, {parameters[k]: v for k, v in self._weights.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"value": self._value, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._value = state["value"]
        self._weights = map_arrays(lambda array: array.as_in_context(mx.cpu()), state["weights"])
