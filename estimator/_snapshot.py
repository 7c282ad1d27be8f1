"""A copy of a net's weights, held in memory."""

from __future__ import annotations

from typing import Any

from ._compat import mx
from ._trainer import master_copies, renew_kvstore, structural_names, write_weights


def host_copies(parameter: Any, all_devices: bool = False) -> list[Any]:
    """Trained weights are alike on every device. Running statistics are each device's own."""
    if parameter._stype != "default":
        return [parameter._reduce()]
    alike = parameter.grad_req != "null" and not all_devices
    arrays = parameter._data[:1] if alike else parameter._data
    return [array.as_nd_ndarray().copyto(mx.cpu()) for array in arrays]


def put_weights(trainer: Any, weights: dict[Any, list[Any]], masters: bool = True) -> None:
    """Write each parameter's values on its devices, and wherever the trainer holds a copy."""
    for parameter, values in weights.items():
        write_weights(parameter, values)
        for master in master_copies(trainer, parameter) if masters else ():
            values[0].as_nd_ndarray().copyto(master)
    if weights and trainer._update_on_kvstore and not trainer._distributed:
        renew_kvstore(trainer)


class WeightSnapshot:
    def __init__(self) -> None:
        self._weights: dict[str, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._weights)

    def take(self, net: Any) -> None:
        parameters = structural_names(net).items()
        self._weights = {name: host_copies(p) for name, p in parameters if p._data is not None}

    def restore(self, estimator: Any) -> None:
        parameters = structural_names(estimator.net)
        put_weights(estimator.trainer, {parameters[k]: v for k, v in self._weights.items()})

    def state_dict(self) -> dict[str, list[Any]]:
        return self._weights

    def load_state_dict(self, state: dict[str, list[Any]]) -> None:
        self._weights = state
