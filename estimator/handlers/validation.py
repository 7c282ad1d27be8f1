"""Validates during a run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._checks import accepted_by, check_handlers, check_period
from .._run.state import run_of
from .._run.tracker import ROLES, name_for_role, tracker_for
from ..data._loader import check_data
from ..events import BatchEnd, EpochEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class ValidationHandler(TrainBegin, BatchEnd, EpochEnd):
    """Call `eval_fn` on `val_data` every `epoch_period` epochs and every `batch_period` batches.

    `eval_fn` is `estimator.evaluate` or the like; None means that of the estimator that runs.
    `event_handlers` are passed on to it. With `at_start`, it also runs before the first step.
    With a `name` such as "test", this is a further set: its values go into the history as
    "test accuracy" and so on, and the `val_data` of `fit` is still validated.
    """

    __name = "validation"
    __at_start = False
    _needs_every_step = True

    def __init__(
        self,
        val_data: Any,
        eval_fn: Callable[..., Any] | None = None,
        epoch_period: int | None = 1,
        batch_period: int | None = None,
        priority: float = -1000,
        event_handlers: Any = None,
        *,
        name: str = "validation",
        at_start: bool = False,
    ) -> None:
        if not (eval_fn is None or callable(eval_fn)):
            raise ValueError(
                f"eval_fn is {eval_fn!r}. Pass a function, such as estimator.evaluate."
            )
        if not (isinstance(name, str) and name.strip()) or name == ROLES[0]:
            raise ValueError(f"name is {name!r}, but must be a word other than {ROLES[0]!r}.")
        self.val_data = val_data
        self.eval_fn = eval_fn
        self.epoch_period = check_period("epoch_period", epoch_period)
        self.batch_period = check_period("batch_period", batch_period)
        self.priority = priority
        self.event_handlers = event_handlers
        self.current_batch = 0
        self.current_epoch = 0
        self.__name, self.__at_start = name, at_start

    @property
    def _is_main(self) -> bool:
        return self.__name == "validation"

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        run = run_of(estimator)
        evaluate = self.eval_fn or estimator.evaluate
        if getattr(evaluate, "__module__", "").startswith(f"{__name__.split('.')[0]}."):
            check_data(self.val_data, "val_data")
            check_handlers(self.event_handlers)
            run.history._declare(f"{self.__name} loss")
        self.current_batch = 0
        self.current_epoch = 0
        run.at("started", lambda: self.__start(estimator))

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self.current_batch += 1
        if self.batch_period and self.current_batch % self.batch_period == 0:
            self.__validate(estimator)

    def epoch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        self.current_epoch += 1
        if self.epoch_period and self.current_epoch % self.epoch_period == 0:
            self.__validate(estimator)

    def __start(self, estimator: Estimator) -> None:
        run = run_of(estimator)
        if run.resumed:
            self.current_epoch, self.current_batch = run.position.epoch, run.position.batch
        elif self.__at_start:
            run.crew.share_weights(estimator, self.val_data)
            self.__validate(estimator)

    @property
    def _validates_on_schedule(self) -> bool:
        return self._is_main and bool(self.epoch_period or self.batch_period)

    def _duty(self) -> tuple[str, list[Any]]:
        return "validation", [self.epoch_period, self.batch_period, self.__at_start]

    def _recorded_names(self, estimator: Estimator) -> dict[str, Any]:
        return {} if self._is_main else tracker_for(estimator, self.__name).names()

    def __validate(self, estimator: Estimator) -> None:
        run, evaluate = run_of(estimator), self.eval_fn or estimator.evaluate
        offered = {"batch_axis": estimator.batch_axis, "event_handlers": self.event_handlers}
        evaluations = run.evaluations
        crew = run.crew.sharing("validation")
        with self.__own_metrics(estimator), run.evaluated_by(crew), run.evaluated_weights():
            evaluate(val_data=self.val_data, **accepted_by(evaluate, offered))
            if run.active and run.evaluations == evaluations:  # it updated the metrics itself
                tracker = tracker_for(estimator, self.__name)
                crew.merge(tracker.metrics)
                run.record(tracker.values())

    @contextmanager
    def __own_metrics(self, estimator: Estimator) -> Iterator[None]:
        """A further set is measured on copies, so `val_metrics` keep the main set's values."""
        if self._is_main:
            yield
            return
        run, main = run_of(estimator), estimator.val_metrics
        estimator._val_metrics = copy.deepcopy(main)
        name_for_role(estimator._val_metrics, self.__name)
        run.evaluation_name = self.__name
        try:
            yield
        finally:
            estimator._val_metrics, run.evaluation_name = main, "validation"
