"""Sets an attribute of the optimizer on a schedule."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._checks import check_call, check_no_scheduler, check_number
from .._mxnet import Trainer, mx
from .._mxnet.trainers import updaters, updates_on_servers
from .._run import Hooks, Traits, run_of
from ..events import BatchBegin, EpochBegin, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class ScheduleHandler(TrainBegin, EpochBegin, BatchBegin, Hooks):
    """Set the optimizer's `attribute`, such as "learning_rate", "wd" or "momentum".

    `schedule` is a function or an `mx.lr_scheduler`. It is called before each epoch, or with
    `by="batch"` before each batch, with the number of those done so far.
    """

    _handler_traits = Traits(runs_when_idle=True, tunes_optimizer=True)

    def __init__(
        self,
        attribute: str,
        schedule: Callable[[int], float],
        *,
        by: str = "epoch",
        priority: float = -400,
    ) -> None:
        if by not in ("epoch", "batch"):
            raise ValueError(f"by is {by!r}, but must be 'epoch' or 'batch'.")
        if not callable(schedule):
            raise ValueError(f"schedule is {schedule!r}. Pass a function, or an mx.lr_scheduler.")
        check_call("schedule", schedule, f"the {by}'s number", 0)
        self.attribute, self.schedule, self.by, self.priority = attribute, schedule, by, priority
        self._name = "lr" if attribute == "learning_rate" else attribute

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        optimizer = estimator.trainer.optimizer
        if self._name == "lr":
            check_no_scheduler(estimator.trainer, self)
        elif not isinstance(self._name, str) or self._name not in vars(optimizer):
            names = [name for name, x in vars(optimizer).items() if isinstance(x, float)]
            raise ValueError(
                f"{type(optimizer).__name__} has no attribute {self.attribute!r}. "
                f"Choose from {', '.join(names)}."
            )
        # MXNet's schedulers remember how far they have got, and a run must start clean.
        stateful = isinstance(self.schedule, mx.lr_scheduler.LRScheduler)
        self._schedule = copy.copy(self.schedule) if stateful else self.schedule

    def epoch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        position = run_of(estimator).position
        self._set(estimator.trainer, position.epoch if self.by == "epoch" else position.batch)

    def batch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        if self.by == "batch":
            self._set(estimator.trainer, run_of(estimator).position.batch)

    def _set(self, trainer: Trainer, done: int) -> None:
        if updates_on_servers(trainer):
            raise ValueError(
                "ScheduleHandler cannot reach an optimizer that runs on the servers. "
                "Create the trainer with update_on_kvstore=False."
            )
        value = check_number(f"The schedule's value at {self.by} {done}", self._schedule(done))
        if self._name == "momentum" and value and not trainer.optimizer.momentum:
            for updater in updaters(trainer):  # no velocity is kept while the momentum is 0
                updater.states = {i: x for i, x in updater.states.items() if x is not None}
        setattr(trainer.optimizer, self._name, value)
