"""The base of handlers that act whenever the weights have been updated."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._run.state import run_of
from ..events import BatchEnd, TrainBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class AfterUpdate(TrainBegin, BatchEnd):
    """With accumulation, most batches bring no update, and an epoch's last one follows them."""

    _needs_every_step = True
    _updates_seen = 0

    def train_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        run = run_of(estimator)

        def count() -> None:
            self._updates_seen = estimator.trainer.optimizer.num_update

        run.at("started", count)
        run.at_every("batches_done", lambda: self.batch_end(estimator))

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        updates = estimator.trainer.optimizer.num_update
        if updates != self._updates_seen:
            self._updates_seen = updates
            self._after_update(estimator)

    def _after_update(self, estimator: Estimator) -> None:
        raise NotImplementedError
