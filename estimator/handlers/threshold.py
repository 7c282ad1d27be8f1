"""Ends a run that is good enough."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._checks import check_number
from .._run.monitor import Monitor
from ..events import EpochEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class ThresholdHandler(TrainBegin, EpochEnd):
    """Stop after the epoch in which `monitor` is at least as good as `target`."""

    def __init__(self, monitor: Any, target: float, mode: str = "auto") -> None:
        self._monitor = Monitor(monitor, mode)
        self.target = check_number("target", target)

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self._monitor.bind(estimator)

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        value = self._monitor.fresh_value()
        if value is not None and self._monitor.reaches(value, self.target):
            estimator.stop(f"{self._monitor.name} reached {value:.4g}")

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._monitor.load_state_dict(state)
