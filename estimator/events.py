"""The events of a run. A handler inherits the mixin of each event that it wants."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .estimator import Estimator


class EventHandler:
    """The base of every handler. A `priority` attribute orders handlers: lower runs first."""


class TrainBegin(EventHandler):
    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        """Called once, before the first epoch."""


class TrainEnd(EventHandler):
    def train_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        """Called once, when a run ends without an exception."""


class EpochBegin(EventHandler):
    def epoch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        """Called before each pass over the data."""


class EpochEnd(EventHandler):
    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool | None:
        """Called after each pass over the data. A true result ends the run."""
        return False


class BatchBegin(EventHandler):
    def batch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        """Called with `batch`, before the forward pass."""


class BatchEnd(EventHandler):
    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool | None:
        """Called with `batch`, `pred`, `label` and `loss`. A true result ends the epoch."""
        return False


class TrainError(EventHandler):
    def train_error(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        """Called with `error`, in place of `train_end`, before an exception leaves the run."""


EVENTS: dict[str, type[EventHandler]] = {
    "train_begin": TrainBegin,
    "epoch_begin": EpochBegin,
    "batch_begin": BatchBegin,
    "batch_end": BatchEnd,
    "epoch_end": EpochEnd,
    "train_end": TrainEnd,
}
