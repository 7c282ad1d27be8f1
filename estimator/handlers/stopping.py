"""Ends a run after so many epochs or batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._checks import check_period
from .._run.state import Ending, run_of
from ..events import BatchEnd, EpochEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class _Limit:
    """Reads as what is left for this run. What the user sets is kept for later runs too."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, handler: Any, owner: type | None = None) -> Any:
        return self if handler is None else vars(handler).get(self.name)

    def __set__(self, handler: Any, value: int | None) -> None:
        vars(handler)[self.name] = vars(handler)[f"_own_{self.name}"] = value


class StoppingHandler(TrainBegin, BatchEnd, EpochEnd):
    """Stop after `max_epoch` epochs or `max_batch` batches, or at the limit of `fit` if sooner."""

    max_epoch = _Limit()
    max_batch = _Limit()
    _counts_batches = _needs_every_step = True

    def __init__(self, max_epoch: int | None = None, max_batch: int | None = None) -> None:
        self.max_epoch = check_period("max_epoch", max_epoch)
        self.max_batch = check_period("max_batch", max_batch)
        self.current_batch = 0
        self.current_epoch = 0
        self.stop_training = False

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self.current_batch = 0
        self.current_epoch = 0
        self.stop_training = False
        self.__take_limits(estimator)
        run = run_of(estimator)
        # Again once every handler has begun, for a later one may resume from a checkpoint.
        run.at("started", lambda: self.__take_limits(estimator) if run.resumed else None)

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool:
        self.current_batch += 1
        if self.max_batch and self.current_batch >= self.max_batch:
            self.__stop(estimator, "batches")
        return self.stop_training

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> bool:
        self.current_epoch += 1
        if self.max_epoch and self.current_epoch >= self.max_epoch:
            self.__stop(estimator, "epochs")
        return self.stop_training

    def __take_limits(self, estimator: Estimator) -> None:
        run = run_of(estimator)
        for name, unit, done in (
            ("max_epoch", "epochs", run.position.epoch),
            ("max_batch", "batches", run.position.batch),
        ):
            own, of_fit = vars(self).get(f"_own_{name}"), getattr(estimator, name, None)
            limits = [max(own - done, 0)] if own else []
            limits += [of_fit] if of_fit else []
            vars(self)[name] = min(limits, default=None)
            if vars(self)[name] == 0:
                run.request_stop(f"reached the limit of {done} {unit}", Ending.LIMIT)

    def __stop(self, estimator: Estimator, unit: str) -> None:
        self.stop_training = True
        run = run_of(estimator)
        done = run.position.epoch if unit == "epochs" else run.position.batch
        run.propose_stop(self, f"reached the limit of {done} {unit}", Ending.LIMIT)
