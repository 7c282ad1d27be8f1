"""Ends a run that has stopped improving."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._snapshot import WeightSnapshot
from .._state import Ending, run_of
from ..events import EpochEnd, TrainBegin, TrainEnd
from ._watching import Watching

if TYPE_CHECKING:
    from ..estimator import Estimator


class EarlyStoppingHandler(TrainBegin, EpochEnd, TrainEnd, Watching):
    """Stop once `patience` measurements in a row have not beaten the best by `min_delta`.

    `monitor` is a metric or its name, and `mode` is "min", "max" or "auto". A `baseline` is the
    value to beat at first. With `restore_best`, the run ends on the best weights, which are held
    in memory.
    """

    _restore_best = False
    best: float
    current_epoch: int
    _best_weights: WeightSnapshot

    def __init__(
        self,
        monitor: Any,
        min_delta: float = 0,
        patience: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        *,
        restore_best: bool = False,
    ) -> None:
        super().__init__()
        self._watch(monitor, mode)
        # Negative where lower is better, as in MXNet.
        self.min_delta = -min_delta if self._monitor.minimises else min_delta
        self.patience = patience
        self.baseline = baseline
        self._restore_best = restore_best
        self._reset()

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        minimised = self._monitor.minimises
        self._bind(estimator)
        if self._monitor.minimises != minimised:
            self.min_delta = -self.min_delta
        self._reset()
        run = run_of(estimator)
        run.at("started", lambda: setattr(self, "current_epoch", run.position.epoch))
        if self._restore_best:
            run.at("finishing", lambda: self._restore(estimator))

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool:
        value = self._monitor.fresh_value()
        if value is not None and self.monitor_op(value - self.min_delta, self.best):
            self.best, self.wait = value, 0
            if self._restore_best:
                with run_of(estimator).evaluated_weights():
                    self._best_weights.take(estimator.net)
        elif value is not None:
            self.wait += 1
            if self.wait >= self.patience:
                self.stopped_epoch, self.stop_training = self.current_epoch, True
                run_of(estimator).request_stop(f"{self._monitor.name} stopped improving")
        self.current_epoch += 1
        return self.stop_training

    def train_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        if self.stopped_epoch > 0:
            # The misspelling is MXNet's, and programs that read logs search for it.
            estimator.logger.info(
                "[Epoch %d] EarlyStoppingHanlder: early stopping due to %s not improving",
                self.stopped_epoch,
                self._monitor.name,
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "wait": self.wait,
            "stopped_epoch": self.stopped_epoch,
            "stop_training": self.stop_training,
            "monitor": self._monitor.state_dict(),
            "best_weights": self._best_weights.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._monitor.load_state_dict(state["monitor"]):
            self.best, self.wait = state["best"], state["wait"]
            self.stopped_epoch, self.stop_training = state["stopped_epoch"], state["stop_training"]
            self._best_weights.load_state_dict(state["best_weights"])

    def _reset(self) -> None:
        self.wait = 0
        self.stopped_epoch = 0
        self.current_epoch = 0
        self.stop_training = False
        self.best = self._monitor.worst if self.baseline is None else self.baseline
        self._best_weights = WeightSnapshot()

    def _restore(self, estimator: Estimator) -> None:
        if not run_of(estimator).ends_as(Ending.PAUSE):
            self._best_weights.restore(estimator)
