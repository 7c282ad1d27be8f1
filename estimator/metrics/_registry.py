"""Metrics by name, groups of them, and compiled speed for MXNet's own metric objects."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .._mxnet import mx_metric, namesake
from ._accuracy import Accuracy, BinaryAccuracy, TopKAccuracy
from ._auc import AUC
from ._binary import F1, MCC
from ._classes import PCC, ConfusionMatrix, Fbeta, Precision, Recall
from ._losses import CrossEntropy, Loss, NegativeLogLikelihood, Perplexity
from ._regression import (
    MAE,
    MSE,
    R2,
    RMSE,
    MeanCosineSimilarity,
    MeanPairwiseDistance,
    PearsonCorrelation,
)


class CompositeEvalMetric(mx_metric.CompositeEvalMetric):
    """Several metrics that are updated and read together."""

    def __init__(
        self,
        metrics: Iterable[Any] | None = None,
        name: str = "composite",
        output_names: Any = None,
        label_names: Any = None,
    ) -> None:
        super().__init__([create(each) for each in metrics or []], name, output_names, label_names)

    def add(self, metric: Any) -> None:
        super().add(create(metric))

    def get(self) -> tuple[list[str], list[Any]]:
        return _unzipped(metric.get_name_value() for metric in self.metrics)

    def get_global(self) -> tuple[list[str], list[Any]]:
        return _unzipped(metric.get_global_name_value() for metric in self.metrics)

    def state_dict(self) -> dict[str, Any]:
        with compiled(self.metrics):
            return {"metrics": [metric.state_dict() for metric in self.metrics]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with compiled(self.metrics):
            for metric, part in self._paired_with(state["metrics"]):
                metric.load_state_dict(part)

    def merge(self, other: CompositeEvalMetric) -> CompositeEvalMetric:
        with compiled([*self.metrics, *other.metrics]):
            for metric, part in self._paired_with(other.metrics):
                metric.merge(part)
        return self

    def _paired_with(self, parts: list[Any]) -> Iterator[tuple[Any, Any]]:
        if len(parts) != len(self.metrics):
            raise ValueError(
                f"This composite has {len(self.metrics)} metrics, and the other {len(parts)}. "
                "Both must hold the same metrics, in the same order."
            )
        return zip(self.metrics, parts)


def _unzipped(groups: Iterable[list[tuple[str, Any]]]) -> tuple[list[str], list[Any]]:
    pairs = [pair for group in groups for pair in group]
    return [name for name, _ in pairs], [value for _, value in pairs]


_ALSO_IN_MXNET = (
    *(Accuracy, TopKAccuracy, F1, MCC, PCC, Perplexity, CrossEntropy, NegativeLogLikelihood),
    *(MAE, MSE, RMSE, PearsonCorrelation, Loss),
)
_NEW = (
    *(BinaryAccuracy, Precision, Recall, Fbeta, ConfusionMatrix, AUC, R2),
    *(MeanCosineSimilarity, MeanPairwiseDistance),
)
_FOR_STOCK_TYPE = {namesake(cls.__name__): cls for cls in _ALSO_IN_MXNET}
_NEW_BY_NAME = {name: cls for cls in _NEW for name in (cls.__name__.lower(), cls().name)}


def create(metric: Any, *args: Any, **kwargs: Any) -> Any:
    """As `mx.metric.create`, but a name or a config gives the compiled metric."""
    if isinstance(metric, list):
        return CompositeEvalMetric([create(each, *args, **kwargs) for each in metric])
    if isinstance(metric, str) and metric.startswith("["):
        name, settings = json.loads(metric)
        return create(name, **settings)
    if isinstance(metric, str) and metric.startswith("{"):
        metric = json.loads(metric)
    if isinstance(metric, dict):
        return create(**metric)
    if isinstance(metric, str):
        stock = mx_metric.registry.get_registry(mx_metric.EvalMetric).get(metric.lower())
        ours = {**_FOR_STOCK_TYPE, mx_metric.CompositeEvalMetric: CompositeEvalMetric}
        if cls := ours.get(stock) if stock else _NEW_BY_NAME.get(metric.lower()):
            return cls(*args, **kwargs)
    return mx_metric.create(metric, *args, **kwargs)


@contextmanager
def compiled(metrics: Iterable[Any]) -> Iterator[None]:
    """Lend MXNet's own metric objects our classes, so that they stay the user's objects."""
    with ExitStack() as stack:
        for metric in metrics:
            cls = _FOR_STOCK_TYPE.get(type(metric))
            if cls is not None and "update" not in vars(metric):
                stack.enter_context(_lent(metric, cls))
        yield


@contextmanager
def _lent(metric: Any, cls: type) -> Iterator[None]:
    metric._lent_by, metric.__class__ = type(metric), cls
    try:
        yield
        metric._settle()
    finally:
        with suppress(Exception):  # anything left to raise would hide the error under way
            metric._settle()
        metric.__class__ = vars(metric).pop("_lent_by")
        vars(metric).pop("_accumulator", None)
