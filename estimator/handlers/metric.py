"""Feeds each batch to the metrics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._checks import check_metrics
from .._mxnet import Metric
from .._run import Hooks, Traits
from .._run.tracker import update_metrics
from ..events import BatchEnd, EpochBegin

if TYPE_CHECKING:
    from ..estimator import Estimator


class MetricHandler(EpochBegin, BatchEnd, Hooks):
    """Reset `metrics` as an epoch begins, and update them after each batch."""

    _handler_traits = Traits(runs_when_idle=False)

    def __init__(self, metrics: Metric | Iterable[Metric] | None, priority: float = -1000) -> None:
        self.metrics = check_metrics(metrics)
        self.priority = priority

    def _fed_metrics(self) -> list[Metric]:
        return self.metrics

    def epoch_begin(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        for metric in self.metrics:
            metric.reset()

    def batch_end(self, estimator: Estimator, *args: Any, **kwargs: Any) -> None:
        update_metrics(self.metrics, kwargs["label"], kwargs["pred"], kwargs["loss"])
