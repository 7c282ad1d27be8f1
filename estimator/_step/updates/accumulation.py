"""Keeps the gradients of several batches for one update."""

from __future__ import annotations

from itertools import repeat
from typing import Any

from ..._mxnet import Array, Model, Parameter
from ..._mxnet.arrays import zero
from ..._mxnet.parameters import (
    arrays_of,
    gradients_of,
    is_fresh,
    set_fresh,
    trainer_parameters,
    trainers_of,
    zero_gradients,
)
from ..._mxnet.trainers import gradient_scale, loss_scaler, set_gradient_scale, trainable
from .sums import widened


class GradientSums:
    """Adds up the gradients of several batches, on each device, without changing `grad_req`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sums: dict[Parameter, list[Array | None]] = {}  # None where a device has no gradient
        self.batches, self._size = 0, 0.0

    def add(self, size: float, samples: int | None = None) -> None:
        """Add the latest batch's gradients, which an update would divide by `size`.

        If the loss is a mean, `samples` is the number that it averaged over. The gradients are then
        scaled to a sum, so that batches of different sizes count in proportion.
        """
        for parameter in trainable(*trainers_of(self._model)):
            pairs = zip(arrays_of(parameter), gradients_of(parameter))
            for index, (array, grad) in enumerate(pairs):
                if not is_fresh(array):
                    continue
                sums = self._sums.setdefault(parameter, [None] * len(arrays_of(parameter)))
                grad = widened(grad.as_nd_ndarray())
                grad = grad * (samples / size) if samples else grad
                sums[index] = grad.copy() if sums[index] is None else sums[index] + grad
                set_fresh(array, False)
            if parameter.grad_req == "add":
                zero_gradients(parameter)
        self.batches += 1
        self._size += samples or size

    def hand_over(self) -> float:
        """Put the sums where the trainer reads gradients. Returns what to divide them by."""
        for parameter, sums in self._sums.items():
            if parameter.grad_req == "null":  # frozen part-way through the group
                continue
            for array, grad, total in zip(arrays_of(parameter), gradients_of(parameter), sums):
                if total is None:
                    zero(grad)
                else:
                    total.astype(grad.dtype, copy=False).copyto(grad.as_nd_ndarray())
                set_fresh(array, True)
        size, self._sums = self._size, {}
        self.batches = self._size = 0
        return size

    def state_dict(self) -> dict[str, Any]:
        parameters = trainer_parameters(self._model).items()
        sums = {name: self._sums[p] for name, p in parameters if p in self._sums}
        # The sums are multiplied by AMP's loss scale. A trainer learns that scale only in a
        # backward pass, and a resumed run may update before it has made one.
        scales = list(map(gradient_scale, trainers_of(self._model)))
        return {"batches": self.batches, "size": self._size, "sums": sums, "scales": scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = trainer_parameters(self._model)
        self.batches, self._size, self._sums = state["batches"], state["size"], {}
        for trainer, scale in zip(trainers_of(self._model), state.get("scales") or repeat(None)):
            if self.batches and loss_scaler(trainer) is not None:
                set_gradient_scale(trainer, scale)
        for name, saved in state["sums"].items():
            grads = gradients_of(parameters[name])
            sums = self._sums[parameters[name]] = [None] * len(grads)
            for index, total in enumerate(saved):  # with fewer devices now, some take several
                if total is not None:
                    index %= len(grads)
                    total = total.as_in_context(grads[index].context)
                    if total.stype != grads[index].stype:  # format 1 stored it dense
                        total = total.tostype(grads[index].stype)
                    sums[index] = total if sums[index] is None else sums[index] + total
