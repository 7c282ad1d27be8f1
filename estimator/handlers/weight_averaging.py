"""Keeps a running average of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks import check_number
from .._mxnet.parameters import distinct_arrays, distinct_parameters, write_weights
from .._run.best_weights import put_weights
from .._run.state import Ending, run_of
from ._after_update import AfterUpdate
from .stopping import StoppingHandler

if TYPE_CHECKING:
    from ..estimator import Estimator


class WeightAveragingHandler(AfterUpdate):
    """Average the weights after each update. Validation uses the average, and the run ends on it.

    Give one of these. Update t then enters the average with the weight shown.

    - `decay`: exponential; 1 - decay.
    - `eta`: polynomial; (eta + 1) / (eta + t). 0 is the plain mean.
    - `last_fraction`: the plain mean over that last part of the run.
    """

    def __init__(
        self,
        *,
        decay: float | None = None,
        eta: float | None = None,
        last_fraction: float | None = None,
        priority: float = -1800,
    ) -> None:
        if [decay, eta, last_fraction].count(None) != 2:
            raise ValueError("Give exactly one of decay, eta and last_fraction.")
        if decay is not None and not 0 <= check_number("decay", decay) < 1:
            raise ValueError(f"decay is {decay!r}, but must be at least 0 and below 1.")
        if eta is not None and check_number("eta", eta) < 0:
            raise ValueError(f"eta is {eta!r}, but must be at least 0.")
        if last_fraction is not None and not 0 < check_number("last_fraction", last_fraction) <= 1:
            raise ValueError(f"last_fraction is {last_fraction!r}, but must be above 0, up to 1.")
        self.decay, self.eta, self.last_fraction = decay, eta, last_fraction
        self.priority = priority
        self._count = 0
        self._averages: dict[str, list[Any]] = {}

    def _join_run(self, estimator: Estimator) -> None:
        run = run_of(estimator)
        self._count, self._averages = 0, {}
        self._parameters = distinct_parameters(estimator.net)
        stoppers = [each for each in run.handlers if isinstance(each, StoppingHandler)]
        # Taken before a resume lowers them.
        self._limits = [(estimator.max_epoch, estimator.max_batch)] + [
            (vars(each).get("_own_max_epoch"), vars(each).get("_own_max_batch"))
            for each in stoppers
        ]
        run.weight_views.append(self._swapped_in)
        run.at("finishing", lambda: self._finish(estimator))

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._averages = state["count"], {}
        for name, saved in state["averages"].items():
            arrays = enumerate(distinct_arrays(self._parameters[name]))
            self._averages[name] = [saved[i % len(saved)].copyto(x.context) for i, x in arrays]

    def _after_update(self, estimator: Estimator) -> None:
        if self.last_fraction and self._share_done(estimator) <= 1 - self.last_fraction + 1e-12:
            return
        self._count += 1
        eta = self.eta or 0
        weight = (eta + 1) / (eta + self._count) if self.decay is None else 1 - self.decay
        for name, parameter in self._parameters.items():
            if parameter._data is None or np.dtype(parameter.dtype).kind != "f":
                continue
            wide = np.promote_types(parameter.dtype, np.float32)
            if name not in self._averages:
                self._averages[name] = [array.astype(wide) for array in distinct_arrays(parameter)]
                continue
            for average, array in zip(self._averages[name], parameter._data):
                average += (array.as_nd_ndarray().astype(wide, copy=False) - average) * weight

    def _share_done(self, estimator: Estimator) -> float:
        """By whichever limit comes first."""
        run = run_of(estimator)
        length = run.feed.epoch_length
        epochs_done = run.epoch + (run.position.batch_in_epoch / length if length else 1)
        done = (epochs_done, run.position.batch)
        return max(x / limit for pair in self._limits for x, limit in zip(done, pair) if limit)

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        parameters = {self._parameters[name]: each for name, each in self._averages.items()}
        trained = {p: [array.copy() for array in distinct_arrays(p)] for p in parameters}
        try:
            for parameter, averages in parameters.items():
                write_weights(parameter, averages)
            yield
        finally:
            for parameter, values in trained.items():
                write_weights(parameter, values)

    def _finish(self, estimator: Estimator) -> None:
        if not run_of(estimator).ends_as(Ending.PAUSE):
            if self.last_fraction and not self._count:
                estimator.logger.warning("WeightAveragingHandler: the run ended before its turn")
            averages = {self._parameters[name]: each for name, each in self._averages.items()}
            put_weights(estimator.trainer, averages)
