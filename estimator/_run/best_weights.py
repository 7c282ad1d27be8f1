"""A copy of a net's weights, held in memory."""

from __future__ import annotations

from typing import Any

from .._mxnet import mx
from .._mxnet.parameters import assign, distinct_arrays, structural_names, write_weights
from .._mxnet.trainers import master_copies, renew_kvstore
from .monitor import Monitor
from .state import run_of


def host_copies(parameter: Any, all_devices: bool = False) -> list[Any]:
    if parameter._stype != "default":
        return [parameter._reduce()]
    arrays = parameter._data if all_devices else distinct_arrays(parameter)
    return [array.as_nd_ndarray().copyto(mx.cpu()) for array in arrays]


def put_weights(trainer: Any, weights: dict[Any, list[Any]], masters: bool = True) -> None:
    """Write each parameter's values on its devices, and wherever the trainer holds a copy."""
    for parameter, values in weights.items():
        write_weights(parameter, values)
        for master in master_copies(trainer, parameter) if masters else ():
            assign(master, values[0])
    if weights and trainer._update_on_kvstore and not trainer._distributed:
        renew_kvstore(trainer)


class BestWeights:
    """The weights that had the monitor's best value, taken when that value was measured."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._value = monitor, monitor.worst
        self._weights: dict[str, list[Any]] = {}

    def follow(self, estimator: Any) -> None:
        """A validation may fall between the moments at which the handler looks."""
        run = run_of(estimator)

        def look() -> None:
            series = run.history.get(self._monitor.name)
            if series and series.batches[-1] == run.position.batch:
                self.offer(estimator, series[-1])

        run.at_every("evaluation_done", look)

    def offer(self, estimator: Any, value: float) -> None:
        if self._monitor.improves(value, self._value):
            parameters = structural_names(estimator.net).items()
            with run_of(estimator).evaluated_weights():
                self._weights = {k: host_copies(p) for k, p in parameters if p._data is not None}
            self._value = value

    def restore(self, estimator: Any) -> None:
        parameters = structural_names(estimator.net)
        put_weights(estimator.trainer, {parameters[k]: v for k, v in self._weights.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"value": self._value, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._value, self._weights = state["value"], state["weights"]
