"""Holds weights within constraints."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._mxnet import NDArray, mx, trainers
from .._mxnet.arrays import assign
from .._mxnet.parameters import arrays_of, matching
from .._run import Run
from ._after_update import AfterUpdate

if TYPE_CHECKING:
    from ..estimator import Estimator


class ConstraintHandler(AfterUpdate):
    """After each update, replace each chosen parameter by `constraint(weights)`.

    `constraint` is one of `estimator.constraints`, or any such function of an `NDArray`.
    `pattern` is a regular expression, searched for in structural names ("0.weight") and in
    MXNet's ("dense0_weight").
    """

    def __init__(
        self, constraint: Callable[[Any], Any], pattern: str = "weight$", priority: float = -1900
    ) -> None:
        if not callable(constraint) or isinstance(constraint, type):
            raise ValueError(f"constraint is {constraint!r}. Pass MaxNorm(3), say, or a function.")
        self.constraint, self.pattern, self.priority = constraint, pattern, priority

    def _run_setup(self, estimator: Estimator, run: Run) -> None:
        trainers.update_on_devices(estimator.trainer, "ConstraintHandler")
        self._parameters = matching(estimator.net, self.pattern)
        self._enrol(estimator, run, ConstraintHandler)

    def _after_update(self, estimator: Estimator, run: Run) -> None:
        for name, parameter in self._parameters.items():
            masters = trainers.master_copies(estimator.trainer, parameter)
            for index, array in enumerate(arrays_of(parameter)):
                exact = masters[index] if masters else array.as_nd_ndarray()
                result = self.constraint(exact)
                if getattr(result, "shape", None) != exact.shape:
                    raise ValueError(
                        f"The constraint on {name} must return an array of shape {exact.shape}, "
                        f"but returned {getattr(result, 'shape', result)!r}."
                    )
                if not isinstance(result, NDArray):
                    result = mx.nd.array(result, exact.context, exact.dtype)
                for target in [array, *masters[index : index + 1]]:
                    if target.handle is not result.handle:
                        assign(target, result)
